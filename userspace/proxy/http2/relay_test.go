package http2

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	traceID     = "4bf92f3577b34da6a3ce929d0e0e4736"
	traceparent = "traceparent=00-" + traceID + "-00f067aa0ba902b7-01"
)

func TestFramesPassBothWays(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.client.headers(1, false, ":method=POST", ":path=/a?b", "host=api.test", traceparent)
		s.client.WriteDataPadded(1, false, []byte("abc"), make([]byte, 6))
		s.client.headers(1, true, "x-sum=1")
		s.client.WritePing(false, [8]byte{1})
		s.client.WriteRawFrame(0xee, 0, 0, []byte("extension"))
		s.server.expect("HEADERS 1 :method=POST :path=/a?b host=api.test "+traceparent,
			"DATA 1 10", "HEADERS 1 x-sum=1 end", "PING 0", "UNKNOWN_FRAME_TYPE_238 0")

		s.server.headers(1, false, ":status=200")
		s.server.WritePushPromise(http2.PushPromiseParam{StreamID: 1, PromiseID: 2, EndHeaders: true})
		s.server.WriteData(1, true, make([]byte, maxFrameSize))
		s.server.WriteGoAway(1, http2.ErrCodeNo, nil)
		s.client.expect("HEADERS 1 :status=200", "PUSH_PROMISE 1", "DATA 1 16384 end", "GOAWAY 0 NO_ERROR 1")

		if got, want := fmt.Sprint(s.guard.charged), "[{POST api.test /a?b "+traceID+"}]"; got != want {
			t.Errorf("charged %s, want %s", got, want)
		}
		s.client.conn.CloseWrite()
		s.server.expect("EOF")
		s.server.WriteRSTStream(2, http2.ErrCodeCancel)
		s.server.conn.CloseWrite()
		s.client.expect("RST_STREAM 2 CANCEL", "EOF")
		if err := <-s.done; err != nil {
			t.Error(err)
		}
	})
}

func TestSettingsAreCapped(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		large := []http2.Setting{{ID: http2.SettingMaxFrameSize, Val: 1 << 20}, {ID: http2.SettingHeaderTableSize, Val: 65536}, {ID: http2.SettingMaxConcurrentStreams, Val: 7}}
		s.client.WriteSettings(large...)
		s.server.WriteSettings(large...)
		s.server.expect("SETTINGS 0 [MAX_FRAME_SIZE = 16384] [HEADER_TABLE_SIZE = 65536] [MAX_CONCURRENT_STREAMS = 7]")
		s.client.expect("SETTINGS 0 [MAX_FRAME_SIZE = 16384] [HEADER_TABLE_SIZE = 4096] [MAX_CONCURRENT_STREAMS = 7]")
	})
}

func TestRefusalKeepsBothHeaderTablesRight(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.client.headers(1, true, ":path=/one", "x-a=1")
		s.server.headers(1, false, ":status=200", "x-r=1")
		s.client.expect("HEADERS 1 :status=200 x-r=1")
		s.client.headers(3, true, ":path=/no", "x-b=2")
		s.client.expect(refusalHead(3), "DATA 3 300 end")

		big := "x-big=" + strings.Repeat("~", 3*maxFrameSize)
		s.client.headers(5, true, ":path=/one", "x-a=1", "x-b=2", big)
		s.client.headers(7, true, ":path=/one", "x-b=2")
		s.server.expect("HEADERS 1 :path=/one x-a=1 end", "HEADERS 5 :path=/one x-a=1 x-b=2 "+big+" end", "HEADERS 7 :path=/one x-b=2 end")
		s.server.headers(5, true, ":status=200", "x-r=1")
		s.client.expect("HEADERS 5 :status=200 x-r=1 end")
	})
}

func TestRefusalConfirmsASmallerTable(t *testing.T) {
	own := ownFrames{tableSize: 0}
	own.headers(1, true, ":status", "429")
	if block := own.take()[frameHeaderLen:]; block[0] != 0x20 {
		t.Errorf("block % x does not begin with a size update", block)
	}
}

func TestRefusalWaitsForItsTurn(t *testing.T) {
	client, clientLeg := newDuplex()
	server, serverLeg := newDuplex()
	defer client.Close()
	defer server.Close()
	go New(clientLeg, serverLeg, newGuard(), false).Run()
	go io.Copy(io.Discard, server)
	c, s := newPeer(t, client), newPeer(t, server)
	framer := http2.NewFramer(nil, client)
	framer.ReadMetaHeaders = hpack.NewDecoder(maxTableSize, nil)
	expect := func(lines ...string) {
		t.Helper()
		for _, want := range lines {
			if f, err := framer.ReadFrame(); err != nil || describe(f) != want {
				t.Fatalf("got %v, %v; want %s", f, err, want)
			}
		}
	}

	// Not before the server's preface.
	io.WriteString(client, http2.ClientPreface)
	c.headers(1, true, ":path=/")
	c.headers(3, true, ":path=/no")
	go func() {
		for _, b := range []byte{0, 0, 6, byte(http2.FrameSettings), 0, 0, 0, 0, 0, 0, byte(http2.SettingMaxConcurrentStreams), 0, 0, 0, 7} {
			server.Write([]byte{b})
		}
	}()
	expect("SETTINGS 0 [MAX_CONCURRENT_STREAMS = 7]", refusalHead(3), "DATA 3 300 end")

	// Not inside a header block.
	go func() {
		s.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: s.encode(":status=200")})
		s.WriteContinuation(1, false, nil) // returns once the relay has passed the first frame on
		c.headers(5, true, ":path=/no")
		s.WriteContinuation(1, true, nil)
	}()
	expect("HEADERS 1 :status=200", refusalHead(5), "DATA 5 300 end")
}

func TestRefusedUpload(t *testing.T) {
	t.Run("is read to its end", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, false, ":path=/no")
			s.client.WriteData(1, false, make([]byte, 1000))
			s.client.expect("WINDOW_UPDATE 0 +1000", "WINDOW_UPDATE 1 +1000")
			s.client.headers(1, true, "x-sum=1")
			s.client.expect(refusalHead(1), "DATA 1 300 end")
			s.server.expect()
		})
	})
	t.Run("pauses", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, false, ":path=/no")
			time.Sleep(uploadPause)
			s.client.expect(refusalHead(1), "DATA 1 300 end", "RST_STREAM 1 NO_ERROR")
			s.client.WriteData(1, false, make([]byte, 10))
			s.client.WriteRSTStream(1, http2.ErrCodeCancel)
			s.client.expect("WINDOW_UPDATE 0 +10")
			s.server.expect()
		})
	})
	t.Run("never ends", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, false, ":path=/no")
			for range uploadTime / (uploadPause / 2) {
				if slices.Contains(s.client.received(), refusalHead(1)) {
					t.Fatal("answered during the upload")
				}
				s.client.WriteData(1, false, []byte{0})
				time.Sleep(uploadPause / 2)
			}
			if !slices.Contains(s.client.received(), refusalHead(1)) {
				t.Error("not answered in time")
			}
		})
	})
	t.Run("waits for 100 Continue", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, false, ":path=/no", "expect=100-Continue")
			s.client.expect(refusalHead(1), "DATA 1 300 end", "RST_STREAM 1 NO_ERROR")
		})
	})
	t.Run("is cancelled", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, false, ":path=/no")
			s.client.WriteRSTStream(1, http2.ErrCodeCancel)
			time.Sleep(uploadTime)
			s.client.expect()
			s.server.expect()
		})
	})
}

func TestRefusalWithoutBody(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		bare := func(id int) string { return strings.Replace(refusalHead(id), "content-length=300", "end", 1) }
		s.client.headers(1, true, ":method=HEAD", ":path=/no")
		s.client.expect(bare(1))
		s.client.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 299})
		s.client.headers(3, true, ":path=/no")
		s.client.expect(bare(3))
	})
}

func TestGRPCRefusal(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		const reply = " :status=200 content-type=application/grpc proxy-status=egress-guard; error=http_request_error" +
			" grpc-status=8 grpc-message=100%25 spent grpc-retry-pushback-ms="
		s.client.headers(1, false, ":path=/no", "content-type=application/grpc+proto")
		s.client.expect("HEADERS 1"+reply+"1500 end", "RST_STREAM 1 NO_ERROR")
		s.client.headers(3, true, ":path=/no", "content-type=application/grpc", traceparent)
		s.client.expect("HEADERS 3" + reply + "-1 end")
	})
}

func TestRefusalsNeverOverrunTheClientsWindow(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.client.headers(1, true, ":path=/download")
		s.server.expect("HEADERS 1 :path=/download end")
		for range 3 {
			s.server.WriteData(1, false, make([]byte, maxFrameSize))
		}
		s.client.received()
		s.client.headers(3, true, ":path=/no")
		s.client.expect(refusalHead(3), "DATA 3 300 end")

		// The server uses all that it believes to be left.
		s.server.WriteData(1, false, make([]byte, maxFrameSize-1))
		s.client.expect()
		s.client.WriteWindowUpdate(0, 300)
		s.client.expect("DATA 1 16383")
		s.server.expect()

		// Now it is the refusals that have to wait.
		s.client.headers(5, true, ":path=/no")
		s.client.headers(7, true, ":path=/no")
		s.client.WriteRSTStream(5, http2.ErrCodeCancel)
		s.client.expect(refusalHead(5), refusalHead(7))
		s.client.WriteWindowUpdate(0, 1000)
		s.client.expect("DATA 7 300 end")
		s.server.expect("WINDOW_UPDATE 0 +700")
	})
}

func TestStreamAfterTheServersGoAwayIsNotCharged(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.server.WriteGoAway(0, http2.ErrCodeNo, nil)
		s.client.expect("GOAWAY 0 NO_ERROR 0")
		s.client.headers(1, true, ":path=/")
		s.client.expect("RST_STREAM 1 REFUSED_STREAM")
		s.server.expect()
		if len(s.guard.charged) > 0 {
			t.Error("a request that the client will retry was charged")
		}
	})
}

func TestDrain(t *testing.T) {
	t.Run("lets streams finish", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.relay.Drain()
			s.client.expect() // no request yet
			s.client.headers(1, true, ":path=/")
			s.client.expect("GOAWAY 0 NO_ERROR 2147483647", "PING 0")
			s.client.headers(3, true, ":path=/on-its-way")
			s.client.WritePing(true, drainPing)
			s.client.expect("GOAWAY 0 NO_ERROR 3")
			s.client.headers(5, true, ":path=/late")
			s.client.expect("RST_STREAM 5 REFUSED_STREAM")
			s.server.expect("HEADERS 1 :path=/ end", "HEADERS 3 :path=/on-its-way end")

			s.server.WriteGoAway(maxStreamID, http2.ErrCodeNo, nil)
			s.server.headers(3, true, ":status=204")
			time.Sleep(time.Hour)
			s.client.expect("GOAWAY 0 NO_ERROR 3", "HEADERS 3 :status=204 end")
			s.server.WriteData(1, true, nil)
			s.client.expect("DATA 1 0 end", "EOF")
			if err := <-s.done; err != nil {
				t.Error(err)
			}
		})
	})
	t.Run("does not wait for a silent client", func(t *testing.T) {
		play(t, func(t *testing.T, s *scene) {
			s.client.headers(1, true, ":path=/")
			s.server.received()
			s.server.headers(1, true, ":status=204")
			s.relay.Drain()
			start := time.Now()
			if err := <-s.done; err != nil || time.Since(start) > roundTripWait+linger {
				t.Errorf("ended after %v with %v", time.Since(start), err)
			}
		})
	})
	t.Run("waits for an upgraded request", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newScene(t, true)
			s.greet()
			s.relay.Drain()
			time.Sleep(time.Hour)
			s.client.expect("GOAWAY 0 NO_ERROR 2147483647", "PING 0", "GOAWAY 0 NO_ERROR 1")
			s.server.headers(1, true, ":status=204")
			s.client.expect("HEADERS 1 :status=204 end", "EOF")
		})
	})
}

func TestViolationsEndTheConnection(t *testing.T) {
	for name, tc := range map[string]struct {
		send        func(*scene)
		code, limit string
	}{
		"request on an old id":  {send: func(s *scene) { s.client.headers(1, true, ":path=/x") }, code: "PROTOCOL_ERROR"},
		"request on an even id": {send: func(s *scene) { s.client.headers(4, true, ":path=/x") }, code: "PROTOCOL_ERROR"},
		"request as trailers":   {send: func(s *scene) { s.client.headers(3, true, ":path=/x") }, code: "PROTOCOL_ERROR"},
		"push":                  {send: func(s *scene) { s.client.WritePushPromise(http2.PushPromiseParam{StreamID: 3, PromiseID: 2}) }, code: "PROTOCOL_ERROR"},
		"stray CONTINUATION":    {send: func(s *scene) { s.client.WriteContinuation(5, true, s.client.encode(":path=/x")) }, code: "PROTOCOL_ERROR"},
		"large frame":           {send: func(s *scene) { s.client.WriteData(3, false, make([]byte, maxFrameSize+1)) }, code: "FRAME_SIZE_ERROR"},
		"bad HPACK": {send: func(s *scene) {
			s.client.WriteHeaders(http2.HeadersFrameParam{StreamID: 5, BlockFragment: []byte{0xfe}, EndHeaders: true})
		}, code: "COMPRESSION_ERROR"},
		"endless CONTINUATION": {send: func(s *scene) {
			s.client.WriteHeaders(http2.HeadersFrameParam{StreamID: 5})
			empty := []byte{0, 0, 0, byte(http2.FrameContinuation), 0, 0, 0, 0, 5}
			s.client.conn.Write(slices.Repeat(empty, maxHeadSize/len(empty)+1))
		}, code: "ENHANCE_YOUR_CALM", limit: LimitHeadSize},
		"HPACK bomb": {send: func(s *scene) {
			s.client.headers(5, true, slices.Repeat([]string{"x=" + strings.Repeat("a", 4000)}, 100)...)
		}, code: "ENHANCE_YOUR_CALM", limit: LimitHeadSize},
		"no memory for a head": {send: func(s *scene) {
			s.guard.allowance.Store(batchSize + 2*freeHeadSize)
			s.client.headers(5, true, ":path=/x", "x="+strings.Repeat("a", freeHeadSize))
		}, code: "ENHANCE_YOUR_CALM"},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(t *testing.T, s *scene) {
				s.client.headers(3, false, ":path=/")
				s.server.expect("HEADERS 3 :path=/")
				tc.send(s)
				s.client.expect("GOAWAY 0 "+tc.code+" 3", "EOF")
				<-s.done
				s.server.expect("EOF")
				if got := strings.Join(s.guard.limits, ","); got != tc.limit || len(s.guard.charged) != 1 {
					t.Errorf("limits %q, charged %v", got, s.guard.charged)
				}
			})
		})
	}
}

func TestRapidReset(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.guard.resets.Store(2)
		s.client.headers(1, true, ":path=/answered")
		s.server.received()
		s.server.headers(1, false, ":status=200")
		s.client.received()
		s.client.WriteRSTStream(1, http2.ErrCodeCancel) // free
		for id := uint32(3); id < 20; id += 2 {
			s.client.headers(id, true, ":path=/")
			s.client.WriteRSTStream(id, http2.ErrCodeCancel)
		}
		s.client.expect("GOAWAY 0 ENHANCE_YOUR_CALM 7", "EOF")
		if n := strings.Count(strings.Join(s.server.received(), ""), "HEADERS"); n != 3 || len(s.guard.charged) != 4 || s.guard.limits[0] != LimitResets {
			t.Errorf("%d more requests passed, %d were charged", n, len(s.guard.charged))
		}
	})
}

func TestOpenStreamsAreBoundedByTheAllowance(t *testing.T) {
	play(t, func(t *testing.T, s *scene) {
		s.guard.allowance.Store(64 * streamCost)
		for i := range uint32(65) {
			s.client.headers(2*i+1, true, ":path=/")
		}
		s.client.expect("RST_STREAM 129 REFUSED_STREAM")
		if n := len(s.server.received()); n != 64 || len(s.guard.charged) != 64 {
			t.Errorf("%d streams passed, %d were charged", n, len(s.guard.charged))
		}
	})
}

func TestClientThatNeverReadsIsNotReadFrom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScene(t, false)
		go io.Copy(io.Discard, s.server.conn)
		io.WriteString(s.client.conn, http2.ClientPreface)
		s.server.WriteSettings()
		io.CopyN(io.Discard, s.client.conn, frameHeaderLen)
		go func() {
			for i := range uint32(1000) {
				s.client.headers(2*i+1, true, ":path=/no")
			}
		}()
		synctest.Wait()
		if n := len(s.guard.charged); n*len(problem) > 2*maxBacklog {
			t.Errorf("%d answers are piling up", n)
		}
	})
}

func TestServerThatSpeaksHTTP1IsHeard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScene(t, false)
		const complaint = "HTTP/1.1 400 Bad Request\r\n\r\n"
		go func() {
			io.WriteString(s.server.conn, complaint)
			s.server.conn.CloseWrite()
		}()
		if got, _ := io.ReadAll(s.client.conn); string(got) != complaint {
			t.Errorf("got %q", got)
		}
	})
}
