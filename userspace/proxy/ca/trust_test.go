package ca

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestTrustAddsToWhatClientsTrusted(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"roots", "company"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(name), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	before := []string{"HOME=/root", "SSL_CERT_FILE=" + dir + "/roots", "DENO_CERT=" + dir + "/company", "CURL_CA_BUNDLE=" + dir + "/missing"}

	after, err := Trust(before, "ours", filepath.Join(dir, "trust"))
	if err != nil {
		t.Fatal(err)
	}

	for name, want := range map[string]string{
		"NODE_EXTRA_CA_CERTS": "ours", "DENO_CERT": "company ours",
		"SSL_CERT_FILE": "roots ours", "REQUESTS_CA_BUNDLE": "roots ours", "CURL_CA_BUNDLE": "roots ours",
	} {
		if got := strings.Join(strings.Fields(firstReadable([]string{lookup(after, name)})), " "); got != want {
			t.Errorf("%s has %q, want %q", name, got, want)
		}
	}
	if again, err := Trust(after, "ours", filepath.Join(dir, "trust")); err != nil || !slices.Equal(again, after) || after[0] != before[0] {
		t.Errorf("%q became %q, %v", after, again, err)
	}
}
