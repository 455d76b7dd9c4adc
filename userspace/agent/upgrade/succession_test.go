package upgrade

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
)

func TestATakeover(t *testing.T) {
	for resignation, tookMetrics := range map[string]bool{"resign": false, "resign with metrics": true} {
		t.Run(resignation, func(t *testing.T) {
			old := startOldAgent(t)
			next := startNewAgent(t, old.dir)
			if next.Offer != testOffer {
				t.Errorf("the offer came as %+v", next.Offer)
			}
			check(t, next.takeCounts(t.Context()))
			next.Dismiss(t.Context(), Terms{TookMetrics: tookMetrics})
			if len(old.calls) != 2 {
				t.Error("Dismiss returned before the old agent had resigned")
			}
			old.await("pause", resignation)
			<-old.Succeeded()
			if old.owns() {
				t.Error("the old agent still acts as the owner")
			}

			if !old.End(t.Context()) {
				t.Error("End reports no successor")
			}
			if old.handingOver.Load() != 1 {
				t.Error("the charges stopped going to the successor before Close")
			}
			old.Close()
			if old.handingOver.Load() != 0 {
				t.Error("HandOverCounts outlives Close")
			}
			if !next.AwaitExit(t.Context()) {
				t.Error("the successor did not see the exit")
			}
		})
	}
}

func TestTheLockPassesToTheSuccessor(t *testing.T) {
	old := startOldAgent(t)
	next := startNewAgent(t, old.dir)
	check(t, next.takeCounts(t.Context()))
	next.Dismiss(t.Context(), Terms{})
	old.await("pause", "resign")
	if !locked(t, old.dir) {
		t.Error("the directory is free while the successor runs")
	}
	next.die()
	if locked(t, old.dir) {
		t.Error("an agent that only drains still holds the directory")
	}
}

func TestTheOldAgentGoesOnAfterASuccessorFails(t *testing.T) {
	for name, fail := range map[string]func(*testing.T, *newAgent){
		"it dies while it builds itself": func(_ *testing.T, next *newAgent) { next.die() },
		"it dies with the counts": func(t *testing.T, next *newAgent) {
			check(t, next.takeCounts(t.Context()))
			next.die()
		},
		"it cannot read the traces": func(t *testing.T, next *newAgent) {
			err := next.TakeCounts(t.Context(), func([]byte) error { return errInjected }, nil)
			if !errors.Is(err, errInjected) {
				t.Errorf("TakeCounts: %v", err)
			}
			next.die()
		},
		"it cannot read the counts": func(t *testing.T, next *newAgent) {
			err := next.TakeCounts(t.Context(), func([]byte) error { return nil }, func(conn net.Conn) error {
				conn.Close()
				return errInjected
			})
			if !errors.Is(err, errInjected) {
				t.Errorf("TakeCounts: %v", err)
			}
			next.die()
		},
		"it skips the counts": func(t *testing.T, next *newAgent) { next.Dismiss(t.Context(), Terms{TookMetrics: true}) },
		"it sends no JSON":    func(_ *testing.T, next *newAgent) { io.WriteString(next.conn, "hello\n") },
	} {
		t.Run(name, func(t *testing.T) {
			old := startOldAgent(t)
			fail(t, startNewAgent(t, old.dir))
			old.await("pause", "resume")
			if !old.owns() || !locked(t, old.dir) {
				t.Error("the old agent has lost the directory")
			}

			another := startNewAgent(t, old.dir)
			check(t, another.takeCounts(t.Context()))
			another.Dismiss(t.Context(), Terms{})
			old.await("pause", "resign")
		})
	}
}

func TestTheOldAgentGoesOnIfItCannotSnapshotItsTraces(t *testing.T) {
	old := startOldAgent(t, func(e *Estate) {
		e.SnapshotTraces = func() ([]byte, error) { return nil, errInjected }
	})
	if err := startNewAgent(t, old.dir).takeCounts(t.Context()); err == nil {
		t.Error("the successor was not told")
	}
	old.await("pause", "resume")
}

func TestTheOldAgentGoesOnIfItCannotPassItsFiles(t *testing.T) {
	old := startOldAgent(t, func(e *Estate) { e.Metrics.(io.Closer).Close() })
	if _, _, err := meet(t.Context(), old.dir); !errors.Is(err, io.EOF) {
		t.Errorf("meet: %v", err)
	}
	old.await("pause", "resume")
}

func TestATakeoverNeedsNoBPFFS(t *testing.T) {
	old := startOldAgent(t, func(e *Estate) {
		e.OpenBPFFS = func() (*os.File, error) { return nil, errInjected }
	})
	next := startNewAgent(t, old.dir)
	if next.BPFFS != nil {
		t.Error("a bpffs was passed")
	}
	check(t, next.takeCounts(t.Context()))
	next.Dismiss(t.Context(), Terms{})
	old.await("pause", "resign")
}

func TestEndGivesUpOnASuccessorThatHangs(t *testing.T) {
	old := startOldAgent(t)
	next := startNewAgent(t, old.dir)
	check(t, next.takeCounts(t.Context()))
	if old.End(cancelled()) {
		t.Error("End reports a successor")
	}
	old.await("pause", "resume")
}

func TestEndWaitsForASuccessorUnderWay(t *testing.T) {
	old := startOldAgent(t)
	next := startNewAgent(t, old.dir)
	succeeded := make(chan bool)
	go func() { succeeded <- old.End(t.Context()) }()

	check(t, next.takeCounts(t.Context()))
	next.Dismiss(t.Context(), Terms{})
	if !<-succeeded {
		t.Error("End reports no successor")
	}
	old.await("pause", "resign")
}

func TestNoSuccessorIsTakenAfterEnd(t *testing.T) {
	old := startOldAgent(t)
	if old.End(t.Context()) || old.owns() {
		t.Error("an agent that has ended has a successor, or acts as the owner")
	}
	if _, _, err := meet(t.Context(), old.dir); err == nil {
		t.Error("it still makes an offer")
	}
}
