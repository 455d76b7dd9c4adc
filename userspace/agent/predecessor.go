package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"egress-guard/userspace/admin"
)

// A takeover, on takeoverSocket. After the first byte, all is JSON.
//
//	old → new   one byte, with the lock, the metrics listener, a socket for the counts
//	            and perhaps the bpffs
//	old → new   offer
//	new → old   stepCounts, once it has built itself
//	old → new   the inbound traces; and on the other socket the counts, then its charges
//	new → old   stepAttached
//	old → new   an empty object, once it has stopped serving; the end, when it has drained
//
// If the connection ends before stepAttached, the old agent goes on.
const (
	takeoverVersion = 1
	passedFiles     = 3 // without the bpffs

	stepCounts   = "counts"
	stepAttached = "attached"
)

var errProtocol = errors.New("the running agent is of a release that this one cannot take over from; stop it first")

type offer struct {
	Version     int    `json:"version"`
	Mark        uint32 `json:"mark"`
	Namespace   uint64 `json:"namespace"`   // the inode of its network namespace
	MetricsAddr string `json:"metricsAddr"` // as it was asked for
}

type step struct {
	Name        string `json:"name"`
	TookMetrics bool   `json:"tookMetrics"`
}

// predecessor is the agent that this one takes over from.
type predecessor struct {
	offer
	conn            *net.UnixConn
	in              *json.Decoder
	metrics, counts *os.File
	bpffs           *os.File // may be nil
}

func meetPredecessor(ctx context.Context, stateDir string) (lock *os.File, p *predecessor, err error) {
	conn, err := admin.Dial(ctx, stateDir, takeoverSocket)
	if err != nil {
		return nil, nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	files, err := receiveFiles(conn)
	if err != nil {
		return nil, nil, errors.Join(err, conn.Close())
	}
	p = &predecessor{conn: conn, in: json.NewDecoder(conn), metrics: files[1], counts: files[2]}
	if len(files) > passedFiles {
		p.bpffs = files[passedFiles]
	}
	if err = p.in.Decode(&p.offer); err == nil && p.Version != takeoverVersion {
		err = errProtocol
	}
	if err != nil {
		p.close()
		return nil, nil, errors.Join(err, files[0].Close())
	}
	return files[0], p, nil
}

func receiveFiles(conn *net.UnixConn) ([]*os.File, error) {
	control := make([]byte, unix.CmsgSpace(4*(passedFiles+1)))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) == 0 {
		return nil, errors.Join(err, io.ErrUnexpectedEOF)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) < passedFiles {
		return nil, errProtocol
	}
	files := make([]*os.File, len(fds))
	for i, fd := range fds {
		files[i] = os.NewFile(uintptr(fd), "inherited")
	}
	return files, nil
}

// takeCounts returns once a decides all charges, the predecessor's too.
func (p *predecessor) takeCounts(ctx context.Context, a *agent) error {
	defer context.AfterFunc(ctx, func() { _ = p.conn.Close() })() // it may be frozen
	counts, err := net.FileConn(p.counts)
	if err := errors.Join(err, p.counts.Close()); err != nil {
		return err
	}
	if err := json.NewEncoder(p.conn).Encode(step{Name: stepCounts}); err != nil {
		return err
	}
	var traces []byte
	if err := p.in.Decode(&traces); err != nil {
		return err
	}
	if err := a.inbound.Restore(traces); err != nil {
		return fmt.Errorf("inbound traces: %w", err)
	}
	return a.table.TakeOver(counts)
}

// dismiss returns once the predecessor serves no more, or has died.
func (p *predecessor) dismiss(tookMetrics bool) {
	if json.NewEncoder(p.conn).Encode(step{stepAttached, tookMetrics}) == nil {
		_ = p.in.Decode(new(struct{}))
	}
}

func (p *predecessor) awaitExit() {
	_, _ = io.Copy(io.Discard, p.conn)
	p.close()
}

func (p *predecessor) close() {
	_ = p.counts.Close()
	_ = p.metrics.Close()
	_ = p.bpffs.Close()
	_ = p.conn.Close()
}
