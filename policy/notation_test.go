package policy

import (
	"regexp"
	"strings"
	"testing"
)

func warningsOfPattern(t *testing.T, pattern string) []*Error {
	t.Helper()
	return mustParse(t, "p.yaml", ruleWith(yamlScalar(pattern), "1", someBudget)).Warnings()
}

func TestAPatternInAnotherNotationGetsItsRE2Form(t *testing.T) {
	const url = "http://billing.internal/v1/pay"
	for pattern, want := range map[string]string{
		`/billing/i`:                            `(?i)billing`,
		`/billing/g`:                            `billing`,
		`/^https?:\/\/billing[^/]*\//`:          `^https?://billing[^/]*/`,
		`/pay$/`:                                `pay$`,
		`#/V1/pay#i`:                            `(?i)/V1/pay`,
		`%r{/v1/pay}`:                           `/v1/pay`,
		`~* /V1/`:                               `(?i)/V1/`,
		`billing\\.internal`:                    `billing\.internal`,
		`/v\\\\d+/`:                             `/v\d+/`,
		`"billing"`:                             `billing`,
		`re.compile(r'billing\.internal')`:      `billing\.internal`,
		`new RegExp("Billing\\.internal", "i")`: `(?i)Billing\.internal`,
		`\(billing\|stock\)\.internal`:          `(billing|stock)\.internal`,
		`%billing.internal%`:                    `.*billing\.internal.*`,
		`billing%.internal`:                     `billing\.internal`,
		`/:version/pay`:                         `/[^/]+/pay`,
		`/v1/{action}`:                          `/v1/[^/]+`,
		`/v1/<string:action>`:                   `/v1/[^/]+`,
		`http://*.internal/*`:                   `http://.*\.internal/.*`,
		`internal/*/pay`:                        `internal/.*/pay`,
		`{billing,stock}.internal`:              `(billing|stock)\.internal`,
		`stock, billing`:                        `stock|billing`,
	} {
		if got := warningsOfPattern(t, pattern); len(got) != 1 || !strings.Contains(got[0].Message, "write '"+want+"'") {
			t.Errorf("%s: got %v, want %s", pattern, got, want)
		}
		if regexp.MustCompile(pattern).MatchString(url) || !regexp.MustCompile(want).MatchString(url) {
			t.Errorf("of %s and %s, only the second should match", pattern, want)
		}
	}
}

func TestOrdinaryPatternsAreNotTakenForAnotherNotation(t *testing.T) {
	for _, pattern := range []string{
		`/billing/`, `/functions/v`, `/assets/img`, `/api/v1/i`, `/api/*`, `/.*/`, `/billing\.internal/`, `^http:\/\/billing\/`,
		`/a{2,3}/`, `/v1:batch`, `%2F`, `/~alice/`, `/(?P<name>[^/]+)`, `[a-z-]*\.internal`, `\$filter=`, `ids=1,2`,
	} {
		if got := warningsOfPattern(t, pattern); len(got) > 0 {
			t.Errorf("%s: %v", pattern, got)
		}
	}
}

func TestWarnsOfAVariableThatWasNotFilledIn(t *testing.T) {
	for _, pattern := range []string{`^http://${GATEWAY}/`, `$GATEWAY/`, `//{{ .Values.host }}/`} {
		if got := warningsOfPattern(t, pattern); len(got) != 1 || !strings.Contains(got[0].Message, "nothing fills in variables") {
			t.Errorf("%s: %v", pattern, got)
		}
	}
}
