package policy

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"
	"github.com/santhosh-tekuri/jsonschema/v6"
)

func compileSchema(t *testing.T) *jsonschema.Schema {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile("policy.schema.json")
	must(t, err)
	return schema
}

func validateBySchema(schema *jsonschema.Schema, text string) error {
	data, err := yaml.YAMLToJSON([]byte(text))
	if err != nil {
		return err
	}
	instance, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err != nil {
		return err
	}
	return schema.Validate(instance)
}

func TestSchemaHasTheParsersKeys(t *testing.T) {
	top := compileSchema(t)
	rule := top.Properties["rules"].Items.(*jsonschema.Schema).Ref
	for schema, keys := range map[*jsonschema.Schema][]string{
		top:                       policyKeys,
		rule:                      ruleKeys,
		rule.Properties["budget"]: budgetKeys,
		rule.Properties["per"]:    perKeys,
		top.Properties["pods"]:    podKeys,
		top.Properties["skip"]:    destinationKeys,
		top.Properties["only"]:    destinationKeys,
		top.Properties["tls"]:     tlsKeys,
	} {
		got, want := slices.Sorted(maps.Keys(schema.Properties)), slices.Sorted(slices.Values(keys))
		if !slices.Equal(got, want) || schema.AdditionalProperties != false {
			t.Errorf("%s has the keys %v, want just %v", schema.Location, got, want)
		}
	}
}

// Each value is put in a valid policy, which the schema and the parser must then
// both accept or both refuse.
func TestSchemaAgreesWithTheParser(t *testing.T) {
	schema := compileSchema(t)
	beside := func(field string) string { return "cgroup: /a\n" + oneRule + field }
	for template, values := range map[string][]string{
		oneRule + "cgroup: @":     {"/a", "[/a, '/b/*']", "[]", "''", "/a/**", "/sys/fs/cgroup/a", "null"},
		oneRule + "pods: @":       {"{}", "{namespace: 'a-*'}", "{namespace: A}", "{labels: {a: 1}}", "{labels: [a]}", "{namespace: a, containers: b}"},
		"cgroup: /a\nrules: @":    {"[]", "[{}]", "x"},
		beside("@"):               {"", "pods: {namespace: a}", "other: 1", "$schema: x", "key: ''", "key: a"},
		beside("mode: @"):         {"enforce", "observe", "audit"},
		beside("arrivals: @"):     {"charge", "ignore", "off"},
		beside("traces: @"):       {"any", "received", "inherited", "all"},
		beside("traceHeaders: @"): {"[]", "b3", "[sentry-trace, b3]", "[traceparent]", "[x-request-id]", "b3, sentry-trace"},
		ruleWith("(?P<fn>x)", "1", someBudget+", per: @"):          {"{header: X-A}", "{baggage: a.b}", "{group: fn}", "{}", "fn", "{header: a, group: fn}", "{header: 'a: b'}", "{group: ''}"},
		ruleWith("x", "1", "{local: 1, global: 1, concurrent: @}"): {"0", "5", "unlimited", "-1"},
		beside("onAgentDown: @"):                                   {"allow", "deny", "block"},
		beside("priority: @"):                                      {"-1", "1.5", "high"},
		beside("skip: {ports: @}"):                                 {"[]", "80", "[0]", "[65535]", "[65536]"},
		beside("only: {cidrs: @}"):                                 {"[]", "[10.0.0.0/8, '::1']", "[host.example]"},
		beside("tls: {inspect: @}"):                                {"[]", "['*.a.example', '::1']", "['*']", "['https://a']", "['a.example:443']"},
		ruleWith("x", "@", someBudget):                             {"0", "0.001", "60", "2592000", "2592001", "1h30m", "1d", "-1"},
		ruleWith("x", "1", "@"):                                    {"{local: 1}", "{global: 1}", "1"},
		ruleWith("x", "1", "{local: @, global: 1}"):                {"0", "-1", "1.5", "unlimited", "none", "1000000000", "1000000001"},
		ruleWith("x", "1", "{local: 1, global: 1, total: @}"):      {"5", "null"},
	} {
		for _, value := range values {
			text := strings.Replace(template, "@", value, 1)
			_, parserErr := Parse("p.yaml", []byte(text))
			if schemaErr := validateBySchema(schema, text); (schemaErr == nil) != (parserErr == nil) {
				t.Errorf("%s\nparser: %v\nschema: %v", text, parserErr, schemaErr)
			}
		}
	}
}
