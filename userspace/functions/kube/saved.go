package kube

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// savedFile lets an agent that starts while the API server is away guard the
// pods that the last one knew. A change of format takes a new name.
const savedFile = "pods-v1.json"

func (p *Pods) load() error {
	if p.opts.StateDir == "" {
		return nil
	}
	data, err := p.opts.ReadState(filepath.Join(p.opts.StateDir, savedFile))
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
	pods := maps.Clone(p.pods)
	p.mu.Unlock()
	data, err := json.Marshal(pods)
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(p.opts.StateDir, savedFile), data, 0o600, renameio.WithTempDir(p.opts.StateDir))
}

// RemoveSaved deletes what agents have saved of pods in a state directory.
func RemoveSaved(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, savedFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
