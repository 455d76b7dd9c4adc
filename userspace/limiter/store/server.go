package store

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/valkey-io/valkey-go"
)

// A server is one connected client, which is replaced whole after a failure: the
// next one reads the password, the DNS and the topology afresh.
type server struct {
	client   valkey.Client
	config   *config
	password string
	layout
	// sharded says that one script cannot reach two slots. A server that hides
	// its shards behind one address shows that only when it refuses such a script.
	sharded atomic.Bool
	closing sync.Once
}

// connect reaches the server at the configured addresses or, failing those, at
// one of members: the nodes that a Cluster was last known to have.
func connect(config *config, members []string) (*server, error) {
	password, err := config.password()
	if err != nil {
		return nil, err
	}
	s := &server{config: config, password: password}
	options := config.client
	// A Sentinel that wants no password accepts any.
	options.Password, options.Sentinel.Password = password, password
	s.client, err = valkey.NewClient(options)
	if err != nil && len(members) > 0 {
		options.InitAddress = members
		s.client, err = valkey.NewClient(options)
	}
	if err != nil {
		return nil, s.redact(err)
	}
	if s.layout, err = readLayout(s.client, config.connectTimeout()); err != nil {
		s.close()
		return nil, s.redact(err)
	}
	s.sharded.Store(s.client.Mode() == valkey.ClientModeCluster)
	return s, nil
}

// members returns the addresses of a Cluster's nodes, or nil for another server.
func (s *server) members() []string {
	if s.client.Mode() != valkey.ClientModeCluster {
		return nil
	}
	return slices.Collect(maps.Keys(s.client.Nodes()))
}

// close does not wait, as a frozen server would make it.
func (s *server) close() { s.closing.Do(func() { go s.client.Close() }) }

// redact hides the password, which a server quotes if it does not know the
// command that carried it.
func (s *server) redact(err error) error {
	if s.password == "" {
		return err
	}
	return errors.New(strings.ReplaceAll(err.Error(), s.password, "xxxxx"))
}

// exec runs a script, and returns by the deadline. The client alone would not
// while its queue is full, or while it reconnects.
func (s *server) exec(wait *deadline, script *valkey.Lua, keys, args []string) (valkey.ValkeyResult, error) {
	done := make(chan valkey.ValkeyResult, 1)
	go func() { done <- script.Exec(wait.ctx, s.client, keys, args) }()
	result, err := wait.await(done)
	if err == nil && result.Error() != nil {
		err = s.redact(result.Error())
	}
	return result, err
}
