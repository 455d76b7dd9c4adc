package e2e

import (
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"egress-guard/tests/rig"
)

const lossyPolicy = `
key: a
cgroup: /fn/a
rules:
  - {matches: /refused, ttl: 3600, budget: {local: 0, global: 0}}
  - {matches: ".*", ttl: 3600, budget: {local: unlimited, global: unlimited}}
`

func TestStreamsCrossALossyLinkUnchanged(t *testing.T) {
	t.Parallel()
	const seed = 1
	connections := rig.Scale(120, 12)
	node := rig.NewNode(t)
	remote, a := node.Remote(), node.Container("/fn/a")
	tunnel := a.Host.Tunnel(remote, rig.Faults{Seed: seed, Delay: 50 * time.Millisecond, Loss: 0.05, Reordering: 0.05, Duplication: 0.05})
	node.Policy("a.yaml", lossyPolicy)
	agent := node.Start()

	var ends sync.WaitGroup
	allowed, refused := 0, 0
	for i := range connections {
		d := newDialogue(seed, i)
		allowed, refused = allowed+len(d.exchanges)-d.refusals, refused+d.refusals
		listener := remote.Listen(1000 + i)
		ends.Go(func() {
			if err := d.playServer(listener); err != nil {
				t.Errorf("the server of %v: %v", d, err)
			}
		})
		ends.Go(func() {
			if err := d.playClient(a, rig.Addr(tunnel.Far[i%2], 1000+i)); err != nil {
				t.Errorf("the client of %v: %v", d, err)
			}
		})
	}
	ends.Wait()

	rig.Equal(t, "allowed", agent.Requests("a", "allowed"), allowed)
	rig.Equal(t, "refused", agent.Requests("a", "refused"), refused)
	rig.Equal(t, "HTTP/1 connections", agent.Metric("egress_guard_connections_total", "protocol=http1"), connections)
	rig.Equal(t, "all connections", agent.Metric("egress_guard_connections_total"), connections)
	if tunnel.Lost.Load() == 0 || tunnel.Reordered.Load() == 0 || tunnel.Duplicated.Load() == 0 {
		t.Errorf("the link lost %d packets, reordered %d and duplicated %d", tunnel.Lost.Load(), tunnel.Reordered.Load(), tunnel.Duplicated.Load())
	}
}

// lossyPatience is long because each loss in a row doubles TCP's wait.
var lossyPatience = max(rig.Patience, 4*time.Minute)

// An exchange is a request and its response. A refused request has none.
type exchange struct{ request, response string }

// A dialogue is all that one connection carries. Both ends know it beforehand.
type dialogue struct {
	seed      uint64
	number    int
	exchanges []exchange
	refusals  int
	// depth is how many requests may be unanswered.
	depth int
	// splitsHeads says that the client may pause inside a head, and not only in a body.
	splitsHeads bool
}

func (d *dialogue) String() string {
	return fmt.Sprintf("dialogue %d (depth %d, split heads %t, %d refusals)", d.number, d.depth, d.splitsHeads, d.refusals)
}

// random returns one of the dialogue's independent streams of numbers.
func (d *dialogue) random(stream int) *rand.Rand {
	return rand.New(rand.NewPCG(d.seed, uint64(d.number<<2|stream)))
}

// newDialogue draws a dialogue. Its first refusal may come at any request, or
// never, so that some connections are direct to the end.
func newDialogue(seed uint64, number int) *dialogue {
	d := &dialogue{seed: seed, number: number}
	random := d.random(0)
	d.depth, d.splitsHeads = []int{1, 1, 2, 8}[random.IntN(4)], random.IntN(4) == 0
	count := rig.Scale(12, 6)
	firstRefusal := random.IntN(count + count/3)
	for i := range count {
		// The last is never refused, so that the connection ends as any other does.
		if i < count-1 && (i == firstRefusal || i > firstRefusal && random.IntN(4) == 0) {
			d.exchanges = append(d.exchanges, exchange{request: "GET /refused HTTP/1.1\r\nHost: api\r\n\r\n"})
			d.refusals++
			continue
		}
		request := tracedGet(rig.NewTrace())
		if random.IntN(3) > 0 {
			request = randomFraming(random).request(randomBody(random)...)
		}
		d.exchanges = append(d.exchanges, exchange{request, randomFraming(random).response(randomBody(random)...)})
	}
	return d
}

func randomFraming(random *rand.Rand) framing { return []framing{sized, chunked}[random.IntN(2)] }

// randomBody returns a few parts, from one byte to several segments long.
func randomBody(random *rand.Rand) (parts []string) {
	for range random.IntN(5) {
		var part strings.Builder
		size := 1 + random.IntN([]int{10, 1500, 12_000}[random.IntN(3)])
		for part.Len() < size {
			fmt.Fprint(&part, random.Uint64(), decoy)
		}
		parts = append(parts, part.String()[:size])
	}
	return parts
}

// writeSplit writes a message in pieces, with a pause after some. The first piece
// has at least whole bytes.
func writeSplit(conn net.Conn, message string, whole int, random *rand.Rand) error {
	for message != "" {
		size := min(len(message), whole+1+random.IntN([]int{4, 60, 3000, 30_000}[random.IntN(4)]))
		if _, err := io.WriteString(conn, message[:size]); err != nil {
			return err
		}
		message, whole = message[size:], 0
		if random.IntN(4) == 0 {
			time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
		}
	}
	return nil
}

// readExactly reads as many bytes as message has, and compares the checksums.
func readExactly(in io.Reader, message string) error {
	sum := sha256.New()
	if n, err := io.CopyN(sum, in, int64(len(message))); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, len(message), err)
	}
	if got, want := [sha256.Size]byte(sum.Sum(nil)), sha256.Sum256([]byte(message)); got != want {
		return fmt.Errorf("%d bytes have the checksum %.4x, want %.4x", len(message), got, want)
	}
	return nil
}

// readEnd reads the end of a stream, before which nothing more may come.
func readEnd(in io.Reader) error {
	if extra, err := io.Copy(io.Discard, in); extra > 0 || err != nil {
		return fmt.Errorf("%d bytes follow the last message, and then: %v", extra, err)
	}
	return nil
}

func readRefusal(in *bufio.Reader) error {
	response, err := http.ReadResponse(in, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusTooManyRequests || response.Close {
		return fmt.Errorf("got %s with %v, want a refusal that keeps the connection", response.Status, response.Header)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

func (d *dialogue) playServer(listener net.Listener) error {
	deadline, random := time.Now().Add(lossyPatience), d.random(1)
	listener.(*net.TCPListener).SetDeadline(deadline)
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(deadline)
	for i, e := range d.exchanges {
		if e.response == "" {
			continue
		}
		if err := readExactly(conn, e.request); err != nil {
			return fmt.Errorf("request %d: %w", i, err)
		}
		if err := writeSplit(conn, e.response, 0, random); err != nil {
			return fmt.Errorf("response %d: %w", i, err)
		}
	}
	return readEnd(conn)
}

func (d *dialogue) playClient(f *rig.Function, address string) error {
	deadline := time.Now().Add(lossyPatience)
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	conn, err := f.TryDial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(deadline)
	// Nagle's algorithm makes small writes wait for the ACK of those before.
	conn.(*net.TCPConn).SetNoDelay(d.number%3 > 0)

	unanswered := make(chan struct{}, d.depth)
	go d.sendRequests(ctx, conn, unanswered)
	in := bufio.NewReader(conn)
	for i, e := range d.exchanges {
		if e.response == "" {
			err = readRefusal(in)
		} else {
			err = readExactly(in, e.response)
		}
		if err != nil {
			return fmt.Errorf("response %d (refused: %t): %w", i, e.response == "", err)
		}
		<-unanswered
	}
	if err := conn.(*net.TCPConn).CloseWrite(); err != nil {
		return err
	}
	return readEnd(in)
}

// sendRequests reports no error: its request then gets no response.
func (d *dialogue) sendRequests(ctx context.Context, conn net.Conn, unanswered chan<- struct{}) {
	random := d.random(2)
	for _, e := range d.exchanges {
		select {
		case unanswered <- struct{}{}:
		case <-ctx.Done():
			return
		}
		whole := strings.Index(e.request, "\r\n\r\n") + len("\r\n\r")
		if d.splitsHeads {
			// A first word that stalls would be sent on as another protocol's.
			whole = strings.Index(e.request, "\r\n") + len("\r")
		}
		if writeSplit(conn, e.request, whole, random) != nil {
			return
		}
	}
}
