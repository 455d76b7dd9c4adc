package memory

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"os"
	"runtime/debug"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// limitInterval is how often the limit is read again: a pod can be resized as it runs.
const limitInterval = 10 * time.Second

// A Limit keeps a pool, and the Go runtime, in proportion to the limit of the process's
// cgroup. If that has none, the pool gets an eighth of the machine's memory.
type Limit struct {
	pool   *Pool
	logger *slog.Logger
}

// NewLimit applies the limit that holds now.
func NewLimit(pool *Pool, logger *slog.Logger) *Limit {
	l := &Limit{pool: pool, logger: logger}
	if err := l.apply(); err != nil {
		l.set(math.MaxInt)
		logger.Warn("cannot read the memory limit of the agent's cgroup; assuming that there is none", "error", err)
	}
	return l
}

// Follow applies each change of the limit, until ctx ends.
func (l *Limit) Follow(ctx context.Context) {
	for ticks := time.Tick(limitInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			_ = l.apply() // the last limit that could be read stands
		}
	}
}

func (l *Limit) apply() error {
	limit, err := memlimit.FromCgroup()
	if errors.Is(err, memlimit.ErrNoLimit) {
		limit, err = math.MaxInt, nil
	}
	if err == nil {
		l.set(int(min(limit, math.MaxInt)))
	}
	return err
}

func (l *Limit) set(limit int) {
	size, goLimit := limit/3, limit/4*3
	if machine, err := memlimit.FromSystem(); err == nil && limit > int(machine) {
		size, goLimit = int(machine/8), math.MaxInt
	}
	if size == l.pool.Size() {
		return
	}
	l.pool.Resize(size)
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(goLimit))
	}
	l.logger.Debug("memory for connections", "bytes", size)
}
