package kube

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// savedFile lets an agent that starts while the API server is away guard the
// pods that the last one knew. A change of format takes a new name.
const savedFile = "pods-v1.json"

func (p *Pods) load() error {
	if p.opts.StateDir == "" {
		return nil
	}
	data, err := os.ReadFile(filepath.Join(p.opts.StateDir, savedFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var saved map[string]pod
	if err := json.Unmarshal(data, &saved); err != nil {
		return err
	}
	for uid, pod := range saved {
		p.pods[uid] = &pod
	}
	return nil
}

func (p *Pods) save() error {
	if p.opts.StateDir == "" {
		return nil
	}
	p.mu.Lock()
	data, err := json.Marshal(p.pods)
	p.mu.Unlock()
	if err != nil {
		return err
	}
	// Two agents write during an upgrade, so each needs a file of its own to rename.
	f, err := os.CreateTemp(p.opts.StateDir, savedFile+".*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(data)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), filepath.Join(p.opts.StateDir, savedFile))
}

// RemoveSaved deletes what agents have saved of pods in a state directory.
func RemoveSaved(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, savedFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
