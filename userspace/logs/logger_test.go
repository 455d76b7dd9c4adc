package logs

import (
	"io"
	"strings"
	"testing"
)

func TestTheLoggerHasTheFormatAndLevelAskedFor(t *testing.T) {
	for format, want := range map[string]string{"text": "msg=shown", "json": `"msg":"shown"`} {
		var out strings.Builder
		logger, err := NewLogger(&out, format, "warn")
		if err != nil {
			t.Fatal(err)
		}
		logger.Info("hidden")
		logger.Warn("shown")
		if got := out.String(); !strings.Contains(got, want) || strings.Contains(got, "hidden") {
			t.Errorf("%s: got %q, want only a line with %s", format, got, want)
		}
	}
}

func TestABadSettingNamesItsFlag(t *testing.T) {
	for _, c := range []struct{ format, level, flag string }{{"xml", "info", "--log-format"}, {"text", "loud", "--log-level"}} {
		if _, err := NewLogger(io.Discard, c.format, c.level); err == nil || !strings.Contains(err.Error(), c.flag) {
			t.Errorf("%s at %s: got %v, want an error that names %s", c.format, c.level, err, c.flag)
		}
	}
}
