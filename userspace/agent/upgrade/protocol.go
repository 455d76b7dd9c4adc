// Package upgrade passes a state directory from a running agent to a new one.
//
// One agent at a time owns a state directory, by a lock on it. A new agent calls
// [Claim], which either takes the lock or meets the [Predecessor] that holds it.
// The owner runs a [Succession], which waits for the next agent.
//
// The two talk on a socket in the directory. After the first byte, all is JSON.
//
//	old → new   one byte, with the lock, the metrics listener, a socket for the counts
//	            and perhaps the bpffs
//	old → new   the Offer and the Standing
//	new → old   the step "counts", once it has built itself
//	old → new   the inbound traces; and on the other socket the counts, then its charges
//	new → old   the step "attached", once its programs are in the kernel
//	old → new   an empty object, once it has stopped serving; the end, when it has drained
//
// If the connection ends before "attached", the old agent goes on. So a new
// agent can fail without harm until then. Around "attached" neither can safely go on
// without the other's word, so one that hangs there is killed by the other.
//
// The two agents may be of different releases.
package upgrade

import (
	"errors"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Socket is the name of the socket in the state directory.
const Socket = "takeover.sock"

// An agent takes over from any version up to its own. They differ only in that an earlier
// one could not go on with the connections that a later one leaves in the kernel.
const version = 3

var errProtocol = errors.New("the running agent is of a release that this one cannot take over from; stop it first")

// An Offer is what the running agent tells a successor about itself.
type Offer struct {
	Mark        uint32 `json:"mark"`
	Namespace   uint64 `json:"namespace"`   // the inode of its network namespace
	MetricsAddr string `json:"metricsAddr"` // as it was asked for
}

// Standing is what the running agent guards. A release that does not tell leaves it empty.
type Standing struct {
	// Policies has the text of each policy in force, by file name. The state
	// directory may lack the latest.
	Policies map[string][]byte `json:"policies,omitempty"`
	// Failing names the functions that a fault of its own leaves unguarded.
	Failing []string `json:"failing,omitempty"`
}

type versionedOffer struct {
	Version int `json:"version"`
	Offer
	Standing
}

// A step says how far the successor has come.
type step struct {
	Name string `json:"name"`
	Terms
}

// Terms are what a successor tells the agent that it dismisses.
type Terms struct {
	// TookMetrics says that it answers on the old agent's metrics address.
	TookMetrics  bool          `json:"tookMetrics"`
	DrainTimeout time.Duration `json:"drainTimeout,omitempty"`
}

const (
	stepCounts   = "counts"
	stepAttached = "attached"
)

// The files are passed in this order. Only the bpffs may be missing.
const (
	fileLock = iota
	fileMetrics
	fileCounts
	fileBPFFS
	fileCount
)

type passedFiles [fileCount]*os.File

func receiveFiles(conn *net.UnixConn) (files passedFiles, err error) {
	control := make([]byte, unix.CmsgSpace(4*fileCount))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return files, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) == 0 {
		return files, errors.Join(err, io.ErrUnexpectedEOF)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return files, errProtocol
	}
	for i, fd := range fds { // the kernel passes no more than control has room for
		files[i] = os.NewFile(uintptr(fd), "inherited")
	}
	if files[fileCounts] == nil {
		files.close()
		return passedFiles{}, errProtocol
	}
	return files, nil
}

func (f *passedFiles) close() {
	for _, file := range f {
		_ = file.Close() // it may be nil, or closed already
	}
}
