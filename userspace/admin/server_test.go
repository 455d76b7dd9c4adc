package admin

import (
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
)

// pipeListener accepts the connections that a test sends it.
type pipeListener struct {
	conns chan net.Conn
	once  sync.Once
}

func (l *pipeListener) Accept() (net.Conn, error) {
	if conn, open := <-l.conns; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *pipeListener) Close() error   { l.once.Do(func() { close(l.conns) }); return nil }
func (l *pipeListener) Addr() net.Addr { return &net.TCPAddr{} }

func TestCloseAnswersAConnectionThatWasAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := &pipeListener{conns: make(chan net.Conn)}
		server := ServeMetrics(listener, prometheus.NewRegistry(), func() error { return nil }, func() error { return nil })
		probe, accepted := net.Pipe()
		defer probe.Close()
		listener.conns <- accepted
		synctest.Wait()

		go server.Close()
		synctest.Wait()

		if _, err := io.WriteString(probe, "GET /healthz HTTP/1.1\r\nHost: agent\r\n\r\n"); err != nil {
			t.Fatal(err)
		}
		if reply, err := io.ReadAll(probe); !strings.HasPrefix(string(reply), "HTTP/1.1 200 ") {
			t.Errorf("got %q, %v", reply, err)
		}
	})
}

// slowAgent has no status until its channel is closed.
type slowAgent chan struct{}

func (a slowAgent) Status() Status { <-a; return Status{} }

func TestWaitOutlastsACommandThatCloseGaveUpOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener, agent := &pipeListener{conns: make(chan net.Conn)}, make(slowAgent)
		server := ServeCommands(listener, agent, nil, nil)
		command, accepted := net.Pipe()
		defer command.Close()
		listener.conns <- accepted
		io.WriteString(command, "GET /status HTTP/1.1\r\nHost: agent\r\n\r\n")
		synctest.Wait()
		server.Close()

		returned := false
		go func() {
			server.Wait()
			returned = true
		}()
		if synctest.Wait(); returned {
			t.Error("Wait returned while the command ran")
		}
		close(agent)
		if synctest.Wait(); !returned {
			t.Error("Wait did not return after the command")
		}
	})
}
