package doctor

import "testing"

func TestJudgeRelease(t *testing.T) {
	for release, want := range map[string]Result{
		"5.15.0-91-generic": Warn, "6.0.19": Warn, "6.1.0-28-amd64": OK, "6.12.9+bpo": OK, "7.0": OK,
	} {
		if got := judgeRelease(release); got.Result != want {
			t.Errorf("%s: %+v", release, got)
		}
	}
}
