package header

import (
	"bytes"
	"net/url"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2/hpack"
)

func TestBothVersionsOfHTTPGiveTheSameValues(t *testing.T) {
	for version, fields := range map[string]Fields{
		"HTTP/1": Lines([]byte("Host: h\r\nX-Tenant-Id: no\r\nX-TENANT:\t a b \r\nOther: x-tenant: no\r\n x-tenant: no\r\nx-tenant:c\n\r\n")),
		"HTTP/2": Decoded([]hpack.HeaderField{
			{Name: ":authority", Value: "h"}, {Name: "x-tenant-id", Value: "no"}, {Name: "x-tenant", Value: "a b"}, {Name: "x-tenant", Value: "c"},
		}),
	} {
		if got := bytes.Join(slices.Collect(fields.Values("x-tenant")), []byte("|")); string(got) != "a b|c" {
			t.Errorf("%s: the values are %q", version, got)
		}
		if host, none := fields.First("host"), fields.First("tenant"); string(host) != "h" || none != nil {
			t.Errorf("%s: the host is %q, and a missing field %q", version, host, none)
		}
	}
}

func TestACloneOutlivesItsBuffer(t *testing.T) {
	buffer := []byte("a: b\r\n\r\n")
	clone := Lines(buffer).Clone()
	clear(buffer)
	if string(clone.First("a")) != "b" || clone.IsZero() || !(Fields{}).Clone().IsZero() {
		t.Errorf("the clone is %+v", clone)
	}
}

// The fields of the first six rows are the examples of the W3C's Baggage.
func TestBaggage(t *testing.T) {
	for _, c := range []struct{ lines, key, want string }{
		{"baggage: key1=value1;property1;property2, key2 = value2, key3=value3; propertyKey=propertyValue", "key1", "value1"},
		{"baggage: key1=value1;property1;property2, key2 = value2, key3=value3; propertyKey=propertyValue", "key2", "value2"},
		{"baggage: key1=value1;property1;property2, key2 = value2, key3=value3; propertyKey=propertyValue", "propertyKey", ""},
		{"baggage: userId=Am%C3%A9lie,serverNode=DF%2028,isProduction=false", "userId", "Amélie"},
		{"baggage: userId=alice\r\nbaggage: serverNode=DF%2028,isProduction=false", "serverNode", "DF 28"},
		{"baggage: userId =   alice", "userId", "alice"},
		{"baggage: userId=alice", "userid", ""},
		{"baggage: broken,,a=b=c+d,a=second", "a", "b=c+d"},
		{"baggage: a=100%,b=1", "a", "100%"},
		{"baggage: a=%zz%4", "a", "%zz%4"},
	} {
		if got := AppendUnescaped(nil, Lines([]byte(c.lines)).Baggage(c.key)); string(got) != c.want {
			t.Errorf("%s of %q is %q, want %q", c.key, c.lines, got, c.want)
		}
	}
}

func FuzzBaggage(f *testing.F) {
	f.Add("a=b;c, d", "Amélie, 100%")
	f.Fuzz(func(t *testing.T, other, value string) {
		AppendUnescaped(nil, Lines([]byte("baggage:"+other)).Baggage("a"))
		if strings.Contains(other, "key") {
			return
		}
		fields := Lines([]byte("baggage:" + other + "\r\nbaggage: key=" + url.PathEscape(value) + ";property\r\n"))
		if got := AppendUnescaped(nil, fields.Baggage("key")); string(got) != value {
			t.Errorf("read %q, want %q", got, value)
		}
	})
}
