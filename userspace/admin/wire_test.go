package admin

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"
)

// The fixtures have every field, as a released agent writes it. Users parse this
// JSON, and so does a command of another release.
func TestTheJSONStaysAsReleased(t *testing.T) {
	for file, value := range map[string]any{"testdata/status.json": new(Status), "testdata/trace.json": new(Trace)} {
		want, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		if err := json.Unmarshal(want, value); err != nil {
			t.Fatal(err)
		}
		got, err := json.MarshalIndent(value, "", "  ")
		if err != nil || !bytes.Equal(got, bytes.TrimSpace(want)) {
			t.Errorf("%s comes back as %s, %v", file, got, err)
		}
	}
}
