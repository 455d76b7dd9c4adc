// Package logs makes the agent's logger, and keeps functions from flooding it.
//
// The logger is a plain [slog.Logger], which each part is handed. Where a
// function can cause a line at will, a [Throttle] stands before that line. A
// [Queue] keeps all of them from waiting for whoever reads the log.
package logs

import (
	"fmt"
	"io"
	"log/slog"
)

// NewLogger returns a logger that writes to w. format and levelName are the
// values of --log-format and --log-level, which its errors name.
func NewLogger(w io.Writer, format, levelName string) (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(levelName)) != nil {
		return nil, fmt.Errorf("--log-level %q: use debug, info, warn or error", levelName)
	}
	options := &slog.HandlerOptions{Level: level}
	switch format {
	case "text":
		return slog.New(slog.NewTextHandler(w, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(w, options)), nil
	}
	return nil, fmt.Errorf("--log-format %q: use text or json", format)
}
