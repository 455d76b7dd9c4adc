package http2

import "testing"

func TestGRPCWebType(t *testing.T) {
	for request, want := range map[string]string{
		"application/grpc-web":                       "application/grpc-web",
		"Application/GRPC-Web+JSON ; charset=utf-8":  "application/grpc-web+json",
		"application/grpc-web-text+proto":            "application/grpc-web-text+proto",
		"application/grpc":                           "",
		"application/grpc-webby":                     "",
		"application/grpc-web+proto\r\nInjected: no": "",
	} {
		if got := GRPCWebType(request); got != want {
			t.Errorf("%q: got %q, want %q", request, got, want)
		}
	}
}
