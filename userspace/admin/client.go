package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Client asks the agent that runs on a state directory.
type Client struct{ StateDir string }

// Status returns the agent's status.
func (c Client) Status(ctx context.Context) (*Status, error) {
	var status Status
	return &status, c.get(ctx, "/status", &status, nil)
}

// Ready returns nil if the agent is ready and runs in the caller's own cgroup.
// In a pod that is a probe which another pod's agent cannot answer.
func (c Client) Ready(ctx context.Context) error {
	return c.get(ctx, "/readyz", nil, inOwnCgroup)
}

// get decodes the reply into value, if there is one. If vet is set, it may
// refuse the connection.
func (c Client) get(ctx context.Context, path string, value any, vet func(*net.UnixConn) error) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	conn, err := Dial(ctx, c.StateDir, Socket)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("only root may ask the agent in %s; use sudo", c.StateDir)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("no agent runs on %s; start one with 'egress-guard run', or name its --state-dir", c.StateDir)
	case err != nil:
		return fmt.Errorf("reach the agent in %s: %w", c.StateDir, err)
	}
	defer conn.Close()
	if vet != nil {
		if err := vet(conn); err != nil {
			return err
		}
	}

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://agent"+path, nil)
	if err != nil {
		return err
	}
	transport := &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		DisableKeepAlives: true,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("ask the agent in %s: %w", c.StateDir, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(response.Body)
		return errors.New(string(bytes.TrimSpace(reason)))
	}
	if value == nil {
		return nil
	}
	return json.NewDecoder(response.Body).Decode(value)
}

func inOwnCgroup(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if failed := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); failed != nil || err != nil {
		return errors.Join(failed, err)
	}
	ours, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	if theirs, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", peer.Pid)); !bytes.Equal(ours, theirs) {
		return fmt.Errorf("the agent that answers (pid %d) runs in another cgroup", peer.Pid)
	}
	return nil
}
