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
	"time"

	"golang.org/x/sys/unix"
)

// Client asks the agent that runs on a state directory.
type Client struct{ StateDir string }

// Status returns the agent's status.
func (c Client) Status(ctx context.Context) (*Status, error) {
	var status Status
	return &status, c.get(ctx, "/status", &status)
}

// get decodes the reply into value.
func (c Client) get(ctx context.Context, path string, value any) error {
	return c.ask(ctx, http.MethodGet, path, nil, value)
}

func (c Client) ask(ctx context.Context, method, path string, body []byte, value any) error {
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

	request, err := http.NewRequestWithContext(ctx, method, "http://agent"+path, bytes.NewReader(body))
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
	if response.StatusCode == http.StatusNotFound && method == http.MethodPost {
		return errors.New("the running agent is of an older release, which lacks this command; upgrade it")
	}
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(response.Body)
		return errors.New(string(bytes.TrimSpace(reason)))
	}
	return json.NewDecoder(response.Body).Decode(value)
}
