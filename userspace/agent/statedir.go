package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"egress-guard/loader"
	"egress-guard/userspace/admin"
	"egress-guard/userspace/agent/upgrade"
	"egress-guard/userspace/functions/kube"
	"egress-guard/userspace/linux/disk"
)

// policiesFile, in the state directory, has the last good policies.
const policiesFile = "policies.json"

// ordersFile, in the state directory, has the blocks, which outlive every agent.
const ordersFile = "orders.json"

// TrustDir, in the state directory, has the certificates that exec's commands trust.
const TrustDir = "trust"

// readState reads a file of the state directory, and gives up if the disk is stuck.
func (a *agent) readState(path string) ([]byte, error) {
	var file fileRead
	if !a.attempt(stepStalls, path, func() { file.data, file.err = os.ReadFile(path) }) {
		return nil, fmt.Errorf("read %s: %w", path, os.ErrDeadlineExceeded)
	}
	return file.data, file.err
}

// listenInStateDir makes the two sockets, which announce publishes.
func (a *agent) listenInStateDir() (err error) {
	if a.commandSocket, err = admin.Listen(a.StateDir, admin.Socket); err != nil {
		return err
	}
	a.onClose(a.commandSocket.Discard)
	if a.takeoverSocket, err = admin.Listen(a.StateDir, upgrade.Socket); err != nil {
		return err
	}
	a.onClose(a.takeoverSocket.Discard)
	return nil
}

// clearState removes all that is ours or, with deny, all that is not needed to
// go on refusing. The caller holds the lock.
func clearState(dir string, deny bool) error {
	var errs []error
	files := []string{admin.Socket, upgrade.Socket}
	if !deny {
		disk.State.Remove(filepath.Join(dir, policiesFile)) // or a write that is still due would bring it back
		files, errs = append(files, policiesFile), append(errs, loader.State(dir).Clear(), kube.RemoveSaved(dir))
		errs = append(errs, os.RemoveAll(filepath.Join(dir, TrustDir)))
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
	lock, err := upgrade.Lock(stateDir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, unix.EWOULDBLOCK):
		return fmt.Errorf("an agent is running on %s; stop it first", stateDir)
	case err != nil:
		return err
	}
	defer lock.Close()
	return errors.Join(clearState(stateDir, false), os.RemoveAll(filepath.Join(stateDir, ordersFile)))
}
