package policy

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"
)

var (
	fencedBlock = regexp.MustCompile("(?ms)^ *```(?:ya?ml|json)\n(.*?)^ *```")
	heredoc     = regexp.MustCompile(`(?ms)\.ya?ml[^\n]*<<'?EOF'?[^\n]*\n(.*?)^EOF`)
)

// policiesIn returns the policies in a YAML or JSON block: the block itself, if
// it has one of a policy's main keys, or those under a chart's "policies".
func policiesIn(t *testing.T, page, block string) []string {
	var top map[string]any
	if err := yaml.Unmarshal([]byte(block), &top); err != nil {
		t.Errorf("%s: a block is not a YAML or JSON mapping: %v", page, err)
	}
	if top["rules"] != nil || top["cgroup"] != nil || top["pods"] != nil {
		return []string{block}
	}
	var texts []string
	charted, _ := top["policies"].(map[string]any)
	for _, value := range charted {
		text, ok := value.(string)
		if !ok {
			data, err := yaml.Marshal(value)
			must(t, err)
			text = string(data)
		}
		texts = append(texts, text)
	}
	return texts
}

func TestEveryPolicyShownIsValid(t *testing.T) {
	shown := map[string][]string{}
	for _, pattern := range []string{"../*.md", "../docs/*.md", "../examples/*"} {
		files, err := filepath.Glob(pattern)
		must(t, err)
		for _, file := range files {
			data, err := os.ReadFile(file)
			must(t, err)
			if !strings.HasSuffix(file, ".md") {
				shown[file] = []string{string(data)}
				continue
			}
			for _, syntax := range []*regexp.Regexp{fencedBlock, heredoc} {
				for _, block := range syntax.FindAllStringSubmatch(string(data), -1) {
					shown[file] = append(shown[file], policiesIn(t, file, block[1])...)
				}
			}
		}
	}
	if len(shown["../docs/policy.md"]) == 0 || len(shown["../examples/checkout.yaml"]) == 0 {
		t.Fatal("the policies of docs/policy.md and examples were not found")
	}

	schema := compileSchema(t)
	for file, texts := range shown {
		for _, text := range texts {
			p, err := Parse(file, []byte(text))
			if err != nil {
				t.Errorf("%v, in:\n%s", err, text)
				continue
			}
			for _, warning := range p.Warnings() {
				t.Errorf("%v, in:\n%s", warning, text)
			}
			if err := validateBySchema(schema, text); err != nil {
				t.Errorf("%s: %v", file, err)
			}
		}
	}
}

func TestExamplesCanShareADirectory(t *testing.T) {
	set, err := NewDir("../examples", nil).Load()
	must(t, err)
	if len(set.Errors) > 0 || len(set.Policies) == 0 {
		t.Errorf("%d policies, and the errors %v", len(set.Policies), set.Errors)
	}
}
