package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"egress-guard/policy"
	"egress-guard/userspace/cli/view"
	"egress-guard/userspace/proxy/ca"
)

func newCheckCommand() *cobra.Command {
	var caDir string
	cmd := &cobra.Command{
		Use:   "check PATH...",
		Short: "Validate policy files",
		Long: `Check validates policy files, or the directories that hold them, as the agent would.
It also warns of rules that cannot work as written, such as one that could only
match inside HTTPS that is not inspected, and of files that could tie for a cgroup or a
pod. It exits 1 on an error, and 0 on warnings.`,
		Example: `  egress-guard check /etc/egress-guard/policies
  sudo egress-guard check --ca-dir /etc/egress-guard/ca checkout.yaml`,
		Args: needArgs(cobra.MinimumNArgs(1), "name a policy file or directory"),
		RunE: func(cmd *cobra.Command, paths []string) error {
			var canInspect func(*policy.Policy) error
			if caDir != "" {
				authority, err := ca.Open(caDir)
				if err != nil {
					return err
				}
				canInspect = func(p *policy.Policy) error {
					for _, host := range p.Inspect {
						if err := authority.CanSign(host); err != nil {
							return err
						}
					}
					return nil
				}
			}
			return check(cmd.OutOrStdout(), cmd.ErrOrStderr(), paths, canInspect)
		},
	}
	cmd.Flags().StringVar(&caDir, "ca-dir", "", "also check that the CA in this directory can sign for each host in tls.inspect")
	return cmd
}

func check(stdout, stderr io.Writer, paths []string, canInspect func(*policy.Policy) error) error {
	var files []string
	for _, path := range paths {
		found, err := policyFiles(path)
		if err != nil {
			return err
		}
		for _, file := range found {
			if !slices.Contains(files, file) {
				files = append(files, file)
			}
		}
	}

	failed := 0
	// Only files of one directory can be in force together.
	claims := map[string]policy.Claims{}
	valid := map[string][]*policy.Policy{}
	for _, file := range files {
		dir := filepath.Dir(file)
		p, err := policy.ReadFile(file, canInspect)
		if err == nil {
			if claims[dir] == nil {
				claims[dir] = policy.Claims{}
			}
			if conflict := claims[dir].Add(p); conflict != nil {
				err = conflict
			}
		}
		if err != nil {
			failed++
			fmt.Fprintln(stderr, view.Printable(err.Error()))
			continue
		}
		valid[dir] = append(valid[dir], p)
		warn(stderr, p.Warnings())
		if !policy.IsPolicyFile(filepath.Base(file)) {
			fmt.Fprintf(stderr, "%s: warning: the agent ignores a file of this name; end it in .yaml, .yml or .json, with no dot in front\n", view.Printable(file))
		}
		fmt.Fprintf(stdout, "%s: ok: %s, %s\n", view.Printable(file), cmp.Or(p.Key, "no key"), view.Count(len(p.Rules), "rule"))
	}
	for _, dir := range slices.Sorted(maps.Keys(valid)) {
		warn(stderr, policy.NewSet(valid[dir]...).Ties())
	}
	if failed > 0 {
		return fmt.Errorf("%d of %s not valid", failed, view.Count(len(files), "file"))
	}
	return nil
}

func warn(stderr io.Writer, warnings []*policy.Error) {
	for _, w := range warnings {
		fmt.Fprintf(stderr, "%s:%d: warning: %s\n", view.Printable(w.File), w.Line, view.Printable(w.Message))
	}
}

// policyFiles returns path itself, unless it is a directory.
func policyFiles(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{filepath.Clean(path)}, nil // Reading it will say what is wrong.
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	var files []string
	for _, entry := range entries {
		if policy.IsPolicyFile(entry.Name()) {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("%s holds no policy; their names end in .yaml, .yml or .json, and subdirectories are not read", path)
	}
	return files, nil
}

// needArgs replaces cobra's count of arguments with what to type.
func needArgs(valid cobra.PositionalArgs, fix string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if valid(cmd, args) != nil {
			return fmt.Errorf("%s; see '%s --help'", fix, cmd.CommandPath())
		}
		return nil
	}
}
