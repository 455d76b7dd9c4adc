package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"egress-guard/userspace/admin"
	"egress-guard/userspace/linux/cgroups"
	"egress-guard/userspace/linux/netns"
)

// statusTimeout is how long a running agent has to say where its functions are.
const statusTimeout = 30 * time.Second

// A namespace is a network namespace in which the agent meets other programs.
type namespace struct {
	name string // "" for the node
	ns   *netns.Namespace
	// trouble is what a running agent reports of it.
	trouble string
}

// locate says where something was found.
func (n namespace) locate(what string) string {
	if n.name == "" {
		return what
	}
	return what + " in " + n.name
}

// findNamespaces opens the node's namespace and, if an agent runs, one of each
// function's. The caller closes them, also after an error.
func findNamespaces(options Options) ([]namespace, error) {
	node, err := openNode(options)
	if err != nil {
		return nil, err
	}
	namespaces := []namespace{{ns: node}}

	ctx, cancel := context.WithTimeout(context.Background(), statusTimeout)
	defer cancel()
	status, err := admin.Client{StateDir: options.StateDir}.Status(ctx)
	if err != nil {
		return namespaces, nil //nolint:nilerr // doctor is mostly run before any agent
	}
	for _, f := range status.Functions {
		ns := openFunction(status.CgroupRoot, f)
		if ns == nil {
			continue
		}
		i := slices.IndexFunc(namespaces, func(n namespace) bool { return n.ns.Inode() == ns.Inode() })
		if i < 0 {
			i, namespaces = len(namespaces), append(namespaces, namespace{name: "function " + f.Name, ns: ns})
		} else {
			_ = ns.Close()
		}
		for _, reported := range f.Namespaces {
			if reported.Inode == ns.Inode() {
				namespaces[i].trouble = reported.Error
			}
		}
	}
	return namespaces, nil
}

// openNode opens the caller's own namespace or, from a pod, that of the node's first process.
func openNode(options Options) (*netns.Namespace, error) {
	if !options.InPod {
		return netns.OpenOwn()
	}
	root, err := cgroups.Root(options.CgroupRoot)
	if err != nil {
		return nil, err
	}
	pid := firstProcess(root, func(dir string) bool { return strings.Contains(strings.TrimPrefix(dir, root), "kubepods") })
	if pid == 0 {
		return nil, errors.New("none of the node's processes is visible; give the pod hostPID: true")
	}
	return netns.Open(netns.Path(pid))
}

func openFunction(root string, f admin.Function) *netns.Namespace {
	for _, path := range f.Cgroups {
		if ns, err := netns.Open(netns.Path(firstProcess(filepath.Join(root, path), func(string) bool { return false }))); err == nil {
			return ns
		}
	}
	return nil
}

// firstProcess returns the lowest process id in and below a cgroup, or 0.
func firstProcess(top string, skip func(dir string) bool) int {
	first := math.MaxInt
	_ = cgroups.Walk(top, func(dir string, _ uint64) error { // what cannot be read has none to offer
		if skip(dir) {
			return fs.SkipDir
		}
		pids, _ := cgroups.Processes(dir)
		for _, pid := range pids {
			if pid != 0 {
				first = min(first, pid)
			}
		}
		return nil
	})
	if first == math.MaxInt {
		return 0
	}
	return first
}

func describeNamespaces(namespaces []namespace, err error) Finding {
	if err != nil {
		return failed(fmt.Errorf("cannot look at the node: %w", err))
	}
	names := []string{fmt.Sprintf("the node's (%d)", namespaces[0].ns.Inode())}
	for _, n := range namespaces[1:] {
		names = append(names, fmt.Sprintf("that of %s (%d)", n.name, n.ns.Inode()))
	}
	return ok("looked at %s", some(names))
}

// survey runs look in each namespace, and says where each of its results is from.
func survey(namespaces []namespace, look func() ([]string, error)) (all []string, _ error) {
	var errs []error
	for _, n := range namespaces {
		errs = append(errs, n.ns.Do(func() error {
			found, err := look()
			for _, what := range found {
				all = append(all, n.locate(what))
			}
			return err
		}))
	}
	return all, errors.Join(errs...)
}

// some lists the first few of names.
func some(names []string) string {
	const most = 3
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
