package policy

import (
	"bytes"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"egress-guard/userspace/linux/turns"
)

// A Dir is a directory of policy files. It remembers each file's last good
// version, which stays in force while the file is broken. Its methods are safe
// for concurrent use.
type Dir struct {
	path   string
	check  func(*Policy) error
	reload chan struct{}

	mu      sync.Mutex
	inForce map[string]version // by file name
	set     *Set               // the latest one made
}

// A version is a valid policy, and the bytes that it came from.
type version struct {
	policy *Policy
	data   []byte
}

// NewDir reads nothing yet. check, unless nil, is a further test that each
// policy must pass at every load.
func NewDir(path string, check func(*Policy) error) *Dir {
	return &Dir{
		path:    filepath.Clean(path),
		check:   check,
		reload:  make(chan struct{}, 1),
		inForce: map[string]version{},
		set:     &Set{},
	}
}

// Load reads the directory as it is now. Faults in files are in [Set.Errors];
// the error is for a directory that cannot be read. A file that has not changed
// yields the same *Policy as before.
func (d *Dir) Load() (*Set, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	contents, err := readContents(d.path)
	if err != nil {
		return nil, fmt.Errorf("read the policy directory: %w", err)
	}
	return d.update(contents, nil), nil
}

// LastGood returns the text of each policy in force, by file name.
func (d *Dir) LastGood() map[string][]byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	files := make(map[string][]byte, len(d.inForce))
	for name, v := range d.inForce {
		files[name] = bytes.Clone(v.data)
	}
	return files
}

// Inherit takes another agent's [Dir.LastGood], so that a file which is broken
// during an upgrade does not lose its limits. Call it before Load.
func (d *Dir) Inherit(files map[string][]byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for name, data := range files {
		if _, known := d.inForce[name]; known {
			continue
		}
		// If this release cannot read it, Load reports the file as it is now.
		if p, err := Parse(filepath.Join(d.path, name), data); err == nil {
			d.inForce[name] = version{p, bytes.Clone(data)}
		}
	}
}

// update puts contents in force. The files named in unsettled are left as they
// were. The caller holds d.mu.
func (d *Dir) update(contents map[string]content, unsettled map[string]bool) *Set {
	next := map[string]version{}
	faults := map[string]*Error{}
	for name, c := range contents {
		turns.Breathe()
		if unsettled[name] {
			continue
		}
		v, err := d.validate(name, c)
		if err != nil {
			faults[name] = err
			v = d.inForce[name]
		}
		if v.policy != nil {
			next[name] = v
		}
	}
	for name := range unsettled {
		if v, ok := d.inForce[name]; ok {
			next[name] = v
		}
		for _, err := range d.set.Errors {
			if err.File == filepath.Join(d.path, name) {
				faults[name] = err
			}
		}
	}
	d.settleConflicts(next, contents, faults)

	var policies []*Policy
	for _, v := range next {
		policies = append(policies, v.policy)
	}
	set := NewSet(policies...)
	for _, name := range slices.Sorted(maps.Keys(faults)) {
		set.Errors = append(set.Errors, faults[name])
	}
	d.inForce, d.set = next, set
	return set
}

func (d *Dir) validate(name string, c content) (version, *Error) {
	v, known := d.inForce[name]
	if !known || c.err != nil || !bytes.Equal(v.data, c.data) {
		p, err := c.parse(filepath.Join(d.path, name))
		if err != nil {
			return version{}, err
		}
		v = version{p, c.data}
	}
	return v, v.policy.check(d.check)
}

// settleConflicts edits next until no two files claim the same thing. What is in
// force stays, and the newcomer is the one in error.
func (d *Dir) settleConflicts(next map[string]version, contents map[string]content, faults map[string]*Error) {
	for again := true; again; {
		again = false
		held := Claims{}
		for _, name := range d.bySeniority(next, contents) {
			p := next[name].policy
			err := held.Add(p)
			if err == nil {
				continue
			}
			delete(next, name)
			// A missing file whose claim has moved to another was renamed.
			if _, exists := contents[name]; exists {
				faults[name] = err
			}
			// Its last good version may in turn clash with another newcomer.
			if old, ok := d.inForce[name]; ok && old.policy != p {
				next[name], again = old, true
			}
		}
	}
}

// bySeniority orders the files of next: those that claim what they claimed
// before, then those with a new claim, then those that are missing.
func (d *Dir) bySeniority(next map[string]version, contents map[string]content) []string {
	var senior, junior, missing []string
	for _, name := range slices.Sorted(maps.Keys(next)) {
		_, exists := contents[name]
		switch old, known := d.inForce[name]; {
		case !exists:
			missing = append(missing, name)
		case known && slices.Equal(old.policy.claims(), next[name].policy.claims()):
			senior = append(senior, name)
		default:
			junior = append(junior, name)
		}
	}
	return slices.Concat(senior, junior, missing)
}
