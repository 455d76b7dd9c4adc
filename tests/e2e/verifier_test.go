package e2e

import (
	"testing"

	"egress-guard/tests/rig"
)

// Verifiers differ tenfold and more in the work that they need for one program, and users
// have kernels that no test boots. That work is also most of the agent's start.
func TestTheProgramsStayFarFromTheVerifiersLimit(t *testing.T) {
	t.Parallel()
	const limit = 1_000_000 // BPF_COMPLEXITY_LIMIT_INSNS
	for _, info := range rig.NewNode(t).Start().ProgramInfos() {
		if steps, known := info.VerifiedInstructions(); !known {
			t.Fatal("this kernel does not tell the verifier's work, as Linux does from 5.16 on")
		} else if steps > limit/4 {
			t.Errorf("%s took the verifier %d steps", info.Name, steps)
		}
	}
}
