package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/functions/kube"
)

// The agent's files in the state directory. The lock is on the directory itself.
const (
	takeoverSocket = "takeover.sock"
	policiesFile   = "policies.json"
)

// claimPatience is how long to wait for an agent that is starting or exiting,
// and so holds the lock but takes no successor.
const claimPatience = 2 * time.Minute

// claim makes the state directory this agent's, or finds the agent to take it
// over from. Either way the lock is held until the file is closed.
func claim(ctx context.Context, dir string) (*os.File, *predecessor, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, nil, fmt.Errorf("make the state directory: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, claimPatience)
	defer cancel()
	for {
		lock, err := lockDir(dir)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return lock, nil, err
		}
		lock, previous, err := meetPredecessor(ctx, dir)
		if err == nil || errors.Is(err, errProtocol) {
			return lock, previous, err
		}
		select {
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.Canceled) {
				return nil, nil, errStopped
			}
			return nil, nil, fmt.Errorf("another agent holds %s and does not hand it over; stop that one, or use another --state-dir (%w)", dir, err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func lockDir(dir string) (*os.File, error) {
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return lock, nil
}

// clearState removes all that is ours or, with deny, all that is not needed to
// go on refusing. The caller holds the lock.
func clearState(dir string, deny bool) error {
	errs := []error{loader.State(dir).Clear(deny)}
	files := []string{admin.Socket, takeoverSocket}
	if !deny {
		files, errs = append(files, policiesFile), append(errs, kube.RemoveSaved(dir))
	}
	for _, name := range files {
		if err := os.Remove(filepath.Join(dir, name)); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Uninstall removes all that agents on a state directory have left, in every
// namespace. With nothing left it does nothing.
func Uninstall(stateDir string) error {
	if err := CheckPrivileges(); err != nil {
		return err
	}
	lock, err := lockDir(stateDir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, unix.EWOULDBLOCK):
		return fmt.Errorf("an agent is running on %s; stop it first", stateDir)
	case err != nil:
		return err
	}
	defer lock.Close()
	return clearState(stateDir, false)
}
