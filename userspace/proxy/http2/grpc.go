package http2

import (
	"net/url"
	"regexp"
	"strings"
	"time"
)

var grpcWebType = regexp.MustCompile(`^(?i)(application/grpc-web(?:-text)?(?:\+[\w.-]{1,32})?)[ \t]*(?:;|$)`)

// GRPCWebType returns the content type for the answer to a gRPC-Web request of this
// type, or "" for any other request. Clients check that it names their own codec.
func GRPCWebType(contentType string) string {
	if len(contentType) < len("application/grpc-web") || contentType[len("application/grpc")] != '-' {
		return "" // every request comes by here
	}
	if match := grpcWebType.FindStringSubmatch(contentType); match != nil {
		return strings.Clone(strings.ToLower(match[1]))
	}
	return ""
}

// GRPCFields returns the names and values of a gRPC answer that has status 200 and no
// body. A bare 429 would read as UNAVAILABLE, which clients retry.
func (r *Refusal) GRPCFields(contentType string) []string {
	pushback := "-1"
	if !r.TraceSpent && r.RetryAfter > 0 {
		pushback = roundUp(r.RetryAfter, time.Millisecond)
	}
	return []string{
		"content-type", contentType, "proxy-status", proxyStatus,
		"grpc-status", "8", "grpc-message", grpcEscape(r.Detail), "grpc-retry-pushback-ms", pushback,
	}
}

func (r *Refusal) grpcHead(contentType string) []string {
	return append([]string{":status", "200"}, r.GRPCFields(contentType)...)
}

// grpcEscape percent-encodes a status message, and leaves its spaces readable.
func grpcEscape(message string) string {
	return strings.ReplaceAll(url.PathEscape(message), "%20", " ")
}
