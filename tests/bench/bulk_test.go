//go:build bench

package bench

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

// These rows download 1 GiB over one connection. The origin uses sendfile and the
// client discards in the kernel, so that neither hides what the guard costs.

const (
	bulkSize  = 1 << 30
	bulkChunk = 16 << 20
	// greeting opens an opaque connection: it is neither HTTP nor TLS.
	greeting = "\x00\x01\x02\x03\r\n\r\n"
)

func (b *bench) body() []trial   { return b.download(bodyService) }
func (b *bench) opaque() []trial { return b.download(opaqueService) }

func (b *bench) download(s service) (trials []trial) {
	b.serveBulk(s)
	for _, who := range withoutPeers {
		client := b.client(who, s)
		measure := func() int {
			b.record(s.Name, who, bulkSize/(1<<20)/b.receiveBulk(client, who, s).Seconds())
			return 1
		}
		trials = append(trials, b.trial(who, s, measure))
	}
	return trials
}

func (b *bench) serveBulk(s service) {
	path := filepath.Join(b.dir, s.Name+".bin")
	rig.Check(b.t, os.WriteFile(path, make([]byte, bulkChunk), 0o644))
	// A failure here shows at the client, as a short download.
	b.network.Router.ServeTCP(s.Port, func(conn *net.TCPConn) {
		if s.Opaque {
			io.ReadFull(conn, make([]byte, len(greeting)))
		} else {
			http.ReadRequest(bufio.NewReader(conn))
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n", bulkSize)
		}
		file, err := os.Open(path)
		if err != nil {
			return
		}
		defer file.Close()
		for range bulkSize / bulkChunk {
			file.Seek(0, io.SeekStart)
			conn.ReadFrom(file)
		}
	})
}

func (b *bench) receiveBulk(client *rig.Function, who string, s service) time.Duration {
	conn := client.Dial(b.address(who, s).String())
	defer conn.Close()
	raw, err := conn.SyscallConn()
	rig.Check(b.t, err)

	began, left := time.Now(), bulkSize
	if s.Opaque {
		_, err = io.WriteString(conn, greeting)
		rig.Check(b.t, err)
	} else {
		_, err = conn.Write(appendRequest(nil, 1))
		rig.Check(b.t, err)
		reader := bufio.NewReader(conn)
		response, err := http.ReadResponse(reader, nil)
		rig.Check(b.t, err)
		if response.StatusCode != http.StatusOK || response.ContentLength != bulkSize {
			b.t.Fatalf("%s: %s with %d bytes", who, response.Status, response.ContentLength)
		}
		left -= reader.Buffered()
	}
	unused := make([]byte, bulkChunk)
	for left > 0 {
		var n int
		rig.Check(b.t, raw.Read(func(fd uintptr) bool {
			n, _, _, _, err = unix.Recvmsg(int(fd), unused, nil, unix.MSG_TRUNC)
			return err != unix.EAGAIN //nolint:errorlint // a bare errno
		}))
		if n <= 0 {
			b.t.Fatalf("%s, %s: the download ended %d bytes short: %v", who, s.Name, left, err)
		}
		left -= n
	}
	return time.Since(began)
}
