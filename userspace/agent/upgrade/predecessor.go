package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"egress-guard/userspace/admin"
)

// A Predecessor is the running agent, as the one that takes over from it sees it.
// That one calls TakeCounts, attaches its programs, and calls Dismiss and
// AwaitExit. If it calls Close before Dismiss, the predecessor goes on.
type Predecessor struct {
	Offer
	Standing
	Metrics *os.File // its listener on the metrics address
	BPFFS   *os.File // where its links are pinned; nil if it could not say

	process *os.File // nil if it cannot be seen
	counts  *os.File
	conn    *net.UnixConn
	in      *json.Decoder
}

// meet returns the running agent, and a share in its lock.
func meet(ctx context.Context, dir string) (*os.File, *Predecessor, error) {
	conn, err := admin.Dial(ctx, dir, Socket)
	if err != nil {
		return nil, nil, err
	}
	defer closeWhenDone(ctx, conn)()
	files, err := receiveFiles(conn)
	if err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	in := json.NewDecoder(conn)
	var offer versionedOffer
	err = in.Decode(&offer)
	if err == nil && (offer.Version < 1 || offer.Version > version) {
		err = errProtocol
	}
	if err != nil {
		files.close()
		_ = conn.Close()
		return nil, nil, err
	}
	return files[fileLock], &Predecessor{
		Offer: offer.Offer, Standing: offer.Standing, Metrics: files[fileMetrics], BPFFS: files[fileBPFFS],
		process: openPeer(conn), counts: files[fileCounts], conn: conn, in: in,
	}, nil
}

// TakeCounts gives the predecessor's inbound traces to restoreTraces, and then
// the socket on which its counts and charges come to takeOver, which owns it.
func (p *Predecessor) TakeCounts(ctx context.Context, restoreTraces func([]byte) error, takeOver func(net.Conn) error) error {
	defer closeWhenDone(ctx, p.conn)()
	if err := json.NewEncoder(p.conn).Encode(step{Name: stepCounts}); err != nil {
		return err
	}
	var traces []byte
	if err := p.in.Decode(&traces); err != nil {
		return err
	}
	if err := restoreTraces(traces); err != nil {
		return fmt.Errorf("inbound traces: %w", err)
	}
	counts, err := net.FileConn(p.counts)
	if err := errors.Join(err, p.counts.Close()); err != nil {
		return err
	}
	return takeOver(counts)
}

// Dismiss reports whether the predecessor has said that it serves no more. If not, it
// has died, is exiting, or has not answered before ctx ended.
func (p *Predecessor) Dismiss(ctx context.Context, terms Terms) bool {
	defer closeWhenDone(ctx, p.conn)()
	return json.NewEncoder(p.conn).Encode(step{stepAttached, terms}) == nil && p.in.Decode(new(struct{})) == nil
}

// AwaitExit reports whether the predecessor has drained or died before ctx ended.
func (p *Predecessor) AwaitExit(ctx context.Context) bool {
	defer closeWhenDone(ctx, p.conn)()
	_, _ = io.Copy(io.Discard, p.conn)
	return ctx.Err() == nil
}

// Close hangs up, and closes the predecessor's files.
func (p *Predecessor) Close() {
	_ = p.process.Close()
	_ = p.counts.Close()
	_ = p.Metrics.Close()
	_ = p.BPFFS.Close()
	_ = p.conn.Close()
}

// closeWhenDone closes c if ctx ends before stop is called. That is how a wait
// for the other agent is ended, for it may be frozen.
func closeWhenDone(ctx context.Context, c io.Closer) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.Close() })
}
