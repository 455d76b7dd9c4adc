package cgroups

import (
	"io/fs"
	"path/filepath"
)

// Walk visits the cgroup at dir and all below it, each before its children are
// listed. Cgroups that are gone, or go meanwhile, are passed over. visit may
// return [fs.SkipDir] or [fs.SkipAll]; any other error ends the walk.
func Walk(dir string, visit func(dir string, id uint64) error) error {
	return filepath.WalkDir(dir, func(dir string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			return nil
		}
		var id uint64
		if err == nil {
			id, err = ID(dir)
		}
		switch {
		case gone(err):
			return fs.SkipDir
		case err != nil:
			return err
		}
		return visit(dir, id)
	})
}
