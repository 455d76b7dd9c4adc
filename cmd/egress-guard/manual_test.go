package main

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

var (
	repository = os.DirFS("../..")

	fence    = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```")
	codeSpan = regexp.MustCompile("`([^`]+)`")
	// invocation finds our arguments in a line of shell. The runbook calls us "guard".
	invocation = regexp.MustCompile(`(?:^ *|\$ |sudo |-- )(?:egress-)?guard +([a-z][^|>#;]*)`)
)

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, file)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// manual returns the text of each page, by its path in the repository.
func manual(t *testing.T) map[string]string {
	t.Helper()
	files, err := fs.Glob(repository, "docs/*.md")
	if err != nil || len(files) == 0 {
		t.Fatalf("no pages in docs: %v", err)
	}
	pages := map[string]string{}
	for _, file := range append(files, "README.md", "CHANGELOG.md") {
		pages[file] = read(t, file)
	}
	return pages
}

// groups returns the first group of each match.
func groups(pattern *regexp.Regexp, text string) (found []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func prose(page string) string { return fence.ReplaceAllString(page, "") }

// shellLines returns the lines that a reader is told to type.
func shellLines(page string) (lines []string) {
	for _, block := range fence.FindAllStringSubmatch(page, -1) {
		for line := range strings.SplitSeq(strings.ReplaceAll(block[2], "\\\n", ""), "\n") {
			if block[1] == "sh" || block[1] == "console" && strings.HasPrefix(line, "$ ") {
				lines = append(lines, line)
			}
		}
	}
	return lines
}

// parse reads a command line as the binary would, and runs nothing.
func parse(arguments string) (*cobra.Command, error) {
	cmd, rest, err := newRootCommand().Find(strings.Fields(arguments))
	if err != nil {
		return nil, err
	}
	cmd.InitDefaultHelpFlag()
	return cmd, cmd.ParseFlags(rest)
}

func TestTheManualsCommandLinesAreValid(t *testing.T) {
	checked := 0
	for file, page := range manual(t) {
		for _, line := range shellLines(page) {
			for _, arguments := range groups(invocation, line) {
				checked++
				cmd, err := parse(arguments)
				if err == nil {
					err = cmd.ValidateArgs(cmd.Flags().Args())
				}
				if err != nil {
					t.Errorf("%s: %s: %v", file, line, err)
				}
			}
		}
		// A sentence may name a command and leave its arguments out.
		for _, span := range groups(codeSpan, prose(page)) {
			for _, arguments := range groups(invocation, span) {
				if _, err := parse(arguments); err != nil {
					t.Errorf("%s: %s: %v", file, span, err)
				}
			}
		}
	}
	if checked == 0 {
		t.Error("no command line was found")
	}
}

func hasFlag(cmd *cobra.Command, name string) bool {
	return cmd.Flags().Lookup(name) != nil ||
		slices.ContainsFunc(cmd.Commands(), func(sub *cobra.Command) bool { return hasFlag(sub, name) })
}

func TestTheManualNamesOnlyRealFlagsAndMakeTargets(t *testing.T) {
	flag, target := regexp.MustCompile(`^--([a-z-]+)`), regexp.MustCompile(`(?:^ *|')make ([a-z0-9-]+)`)
	root, makefiles := newRootCommand(), read(t, "Makefile")+read(t, "deploy/deploy.mk")
	for file, page := range manual(t) {
		for _, code := range append(shellLines(page), groups(codeSpan, prose(page))...) {
			for _, name := range groups(flag, code) {
				if !hasFlag(root, name) {
					t.Errorf("%s: no command has --%s", file, name)
				}
			}
			for _, name := range groups(target, code) {
				if !strings.Contains(makefiles, "\n"+name+":") {
					t.Errorf("%s: make has no target %s", file, name)
				}
			}
		}
	}
}

func TestTheReadmeShowsWhatInitPrints(t *testing.T) {
	readme := read(t, "README.md")
	arguments := groups(regexp.MustCompile(`(?m)^egress-guard (init [^>]*)`), readme)
	if len(arguments) != 1 {
		t.Fatalf("the README runs init %d times", len(arguments))
	}
	var out bytes.Buffer
	root := newRootCommand()
	root.SetOut(&out)
	root.SetArgs(strings.Fields(arguments[0]))
	if err := root.Execute(); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(readme, "```yaml\n"+out.String()+"```") {
		t.Errorf("the README lacks:\n%s", &out)
	}
}

// resolve checks a path from the repository's root, with or without an anchor.
func resolve(pages map[string]string, file, anchor string) error {
	if _, err := fs.Stat(repository, file); err != nil || anchor == "" {
		return err
	}
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range groups(regexp.MustCompile(`(?m)^#+ (.*)`), prose(pages[file])) {
		if strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-") == anchor {
			return nil
		}
	}
	return fmt.Errorf("%s has no heading #%s", file, anchor)
}

func TestTheManualsLinksResolve(t *testing.T) {
	pages, relativeLink := manual(t), regexp.MustCompile(`\]\(([^):]+)\)`)
	linked := map[string]bool{"README.md": true}
	for file, page := range pages {
		for _, link := range groups(relativeLink, prose(page)) {
			target, anchor, _ := strings.Cut(link, "#")
			if target == "" {
				target = path.Base(file)
			}
			target = path.Join(path.Dir(file), target)
			if err := resolve(pages, target, anchor); err != nil {
				t.Errorf("%s: %v", file, err)
			}
			if file == "README.md" {
				linked[target] = true
			}
		}
	}
	for file := range pages {
		if !linked[file] {
			t.Errorf("the README does not link to %s", file)
		}
	}
}

func TestWhatTheSourceSaysToReadExists(t *testing.T) {
	pages, reference := manual(t), regexp.MustCompile(`\b(docs/[\w-]+\.md)(?:#([\w-]+))?`)
	check := func(file string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		for _, match := range reference.FindAllStringSubmatch(read(t, file), -1) {
			if err := resolve(pages, match[1], match[2]); err != nil {
				t.Errorf("%s: %v", file, err)
			}
		}
		return nil
	}
	for _, dir := range []string{"cmd", "deploy", "examples", "policy", "userspace"} {
		if err := fs.WalkDir(repository, dir, check); err != nil {
			t.Error(err)
		}
	}
}
