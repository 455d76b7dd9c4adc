package store

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/valkey-io/valkey-go"
)

// The defaults of Options.
const (
	DefaultPrefix  = "egress-guard"
	DefaultTimeout = 200 * time.Millisecond
)

// Options configure a Store. Only URL is required.
type Options struct {
	// URL is redis://[user[:password]@]host[:port][/db], or rediss:// for TLS.
	// Each addr=host:port in its query names another Cluster node or Sentinel,
	// and master_set=NAME selects Sentinel.
	URL string
	// Password overrides the one in URL. PasswordFile overrides both, and is read
	// again at each reconnection.
	Password, PasswordFile string
	// CAFile holds the certificates to trust in place of the system's.
	CAFile string
	// Prefix starts every key.
	Prefix string
	// Timeout is the longest that a charge waits for the server. Time in which
	// this process could not run does not count.
	Timeout time.Duration
	Logger  *slog.Logger
	// Dial replaces the net package's dialer.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// config is Options checked, and with the defaults filled in.
type config struct {
	Options
	client  valkey.ClientOption
	address string // fit to be shown
}

// errURL never quotes the URL, or any part of it: a password with a character
// that needed escaping ends up in the wrong part.
var errURL = errors.New("--store is not of the form redis://[user@]host[:port][/db][?addr=host:port&master_set=NAME]" +
	" (rediss:// for TLS); give the password with --store-password-file, or percent-encode it")

func (o Options) parse() (config, error) {
	o.Prefix, o.Timeout = cmp.Or(o.Prefix, DefaultPrefix), cmp.Or(o.Timeout, DefaultTimeout)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Timeout < 0 {
		return config{}, errors.New("--store-timeout must be positive, such as 200ms")
	}
	if strings.ContainsAny(o.Prefix, "{}") {
		return config{}, errors.New("--store-prefix must not hold { or }, which choose a key's Cluster slot")
	}
	c := config{Options: o}
	if err := c.parseURL(strings.TrimSpace(o.URL)); err != nil {
		return config{}, err
	}
	if err := c.loadCA(); err != nil {
		return config{}, err
	}
	if _, err := c.password(); err != nil {
		return config{}, err
	}

	client := &c.client
	// The client sends no CLIENT command, since managed servers often forbid those.
	client.ClientSetInfo = valkey.DisableClientSetInfo
	client.DisableCache = true
	client.DisableRetry = true    // a charge that is sent twice counts twice
	client.PipelineMultiplex = -1 // one connection to each server, however many cores
	client.ReadBufferEachConn, client.WriteBufferEachConn = 32<<10, 32<<10
	client.Dialer.Timeout = c.connectTimeout()
	client.Sentinel.Dialer, client.Sentinel.TLSConfig = client.Dialer, client.TLSConfig
	if o.Dial != nil {
		client.DialCtxFn = func(ctx context.Context, address string, _ *net.Dialer, config *tls.Config) (net.Conn, error) {
			conn, err := o.Dial(ctx, "tcp", address)
			if err == nil && config != nil {
				conn = tls.Client(conn, config)
			}
			return conn, err
		}
	}
	return c, nil
}

func (c *config) parseURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.Scheme == "unix" || u.Fragment != "" {
		return errURL
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return errURL
	}
	for name := range query {
		if !slices.Contains([]string{"addr", "db", "master_set", "sentinel_username"}, name) {
			return errURL
		}
	}
	if c.client, err = valkey.ParseURL(text); err != nil {
		return errURL
	}
	c.client.Sentinel.Username = query.Get("sentinel_username")
	c.address = u.Scheme + "://" + strings.Join(c.client.InitAddress, ",")
	return nil
}

func (c *config) loadCA() error {
	if c.CAFile == "" {
		return nil
	}
	if c.client.TLSConfig == nil {
		return errors.New("--store-ca is set, but --store does not use TLS: start it with rediss://")
	}
	pem, err := os.ReadFile(c.CAFile)
	if err != nil {
		return fmt.Errorf("--store-ca: %w", err)
	}
	c.client.TLSConfig.RootCAs = x509.NewCertPool()
	if !c.client.TLSConfig.RootCAs.AppendCertsFromPEM([]byte(strings.TrimPrefix(string(pem), byteOrderMark))) {
		return fmt.Errorf("--store-ca: %s holds no PEM certificate", c.CAFile)
	}
	return nil
}

const byteOrderMark = "\uFEFF"

func (c *config) password() (string, error) {
	if c.PasswordFile == "" {
		return cmp.Or(strings.TrimRight(c.Password, "\r\n"), c.client.Password), nil
	}
	data, err := os.ReadFile(c.PasswordFile)
	if err != nil {
		return "", fmt.Errorf("--store-password-file: %w", err)
	}
	password := strings.TrimRight(strings.TrimPrefix(string(data), byteOrderMark), "\r\n")
	if password == "" {
		return "", fmt.Errorf("--store-password-file: %s is empty", c.PasswordFile)
	}
	return password, nil
}

func (c *config) connectTimeout() time.Duration { return max(2*time.Second, c.Timeout) }
