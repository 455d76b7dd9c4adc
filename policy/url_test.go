package policy

import (
	"bytes"
	"net/url"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

var urlCases = []struct{ scheme, authority, target, want string }{
	{"http", "a.example", "/x?y=1", "http://a.example/x?y=1"},
	{"http", "A.Example.:80", "/X", "http://a.example/X"},
	{"https", "a.example:0443", "/", "https://a.example/"},
	{"https", "a.example:80", "/", "https://a.example:80/"},
	{"http", "a.example:", "/", "http://a.example/"},
	{"http", "%41.example", "/", "http://a.example/"},
	{"http", "[FD00::80]", "/", "http://[fd00::80]/"},
	{"http", "[fd00::1]:80", "/", "http://[fd00::1]/"},
	{"http", "user:secret@a", "/", "http://a/"},
	{"http", "a", "/a//b%2fc?x=1;y=2", "http://a/a//b%2Fc?x=1;y=2"},
	{"http", "a", "/%61%7E%zz%4?%62=/../%2f%", "http://a/a~%zz%4?b=/../%2F%"},
	{"http", "a", "/x/%2e%2E/y/./z/..", "http://a/y/"},
	{"http", "a", "/../../x", "http://a/x"},
	{"http", "a", "/x/..y/...", "http://a/x/..y/..."},
	{"http", "a", "//b/x", "http://a//b/x"},
	{"http", "a", "/x#y?z", "http://a/x"},
	{"http", "proxy", "HTTPS://u:p@B:443/x/../y", "https://b/y"},
	{"http", "proxy", "http://b?q", "http://b/?q"},
	{"http", "a", "http:/x", "http://a/x"},
	{"http", "a", "http:///x", "http://a/x"},
	{"https", "proxy", "b.example:443", "https://b.example/"},
	{"http", "proxy", "[::1]:8080", "http://[::1]:8080/"},
	{"http", "a", "*", "http://a/"},
	{"http", "a", "", "http://a/"},
	{"http", "a", "x/y", "http://a/x/y"},
}

func TestAppendURL(t *testing.T) {
	buf := make([]byte, 0, 256)
	for _, c := range urlCases {
		authority, target := []byte(c.authority), []byte(c.target)
		if got := AppendURL([]byte("/Kept."), c.scheme, authority, target); string(got) != "/Kept."+c.want {
			t.Errorf("%s %s %s: got %s, want %s", c.scheme, c.authority, c.target, got, c.want)
		}
		if allocs := testing.AllocsPerRun(10, func() { AppendURL(buf, c.scheme, authority, target) }); allocs > 0 {
			t.Errorf("%s: %v allocations", c.target, allocs)
		}
	}
}

func TestDotSegmentsAgreeWithNetURL(t *testing.T) {
	base := &url.URL{Scheme: "http", Host: "a"}
	rapid.Check(t, func(t *rapid.T) {
		segments := rapid.SliceOf(rapid.SampledFrom([]string{".", "..", "...", "x", "y.z", ".x"})).Draw(t, "segments")
		path := "/" + strings.Join(segments, "/")
		want := base.ResolveReference(&url.URL{Path: path}).String()
		if got := AppendURL(nil, "http", []byte("a"), []byte(path)); string(got) != want {
			t.Fatalf("%s: got %s, want %s", path, got, want)
		}
	})
}

func FuzzAppendURL(f *testing.F) {
	for _, c := range urlCases {
		f.Add([]byte(c.authority), []byte(c.target))
	}
	f.Fuzz(func(t *testing.T, authority, target []byte) {
		if got := AppendURL([]byte("/Kept."), "http", authority, target); !bytes.HasPrefix(got, []byte("/Kept.")) {
			t.Fatalf("what was in dst changed: %q", got)
		}
		// No path can leave its host, or keep a dot segment.
		got := AppendURL(nil, "http", []byte("a"), append([]byte("/"), target...))
		path, ok := bytes.CutPrefix(got, []byte("http://a/"))
		path, _, _ = bytes.Cut(path, []byte("?"))
		for segment := range bytes.SplitSeq(path, []byte("/")) {
			if !ok || string(segment) == "." || string(segment) == ".." {
				t.Fatalf("%q became %q", target, got)
			}
		}
	})
}
