package upgrade

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestClaimRefusesAnotherRelease(t *testing.T) {
	for name, play := range map[string]func(*stage){
		"a later version": func(s *stage) { s.offer(4, `{"version":4}`) },
		"too few files":   func(s *stage) { s.offer(2, v1Offer) },
	} {
		t.Run(name, func(t *testing.T) {
			if _, _, err := Claim(t.Context(), script(t, play)); !errors.Is(err, errProtocol) {
				t.Errorf("Claim: %v", err)
			}
		})
	}
}

func TestClaimTakesTheDirectoryOfAnAgentThatDiesAsTheyMeet(t *testing.T) {
	for name, play := range map[string]func(*stage){
		"before its files": func(*stage) {},
		"within its offer": func(s *stage) { s.offer(4, v1Offer[:10]) },
	} {
		t.Run(name, func(t *testing.T) {
			lock, previous, err := Claim(t.Context(), script(t, play))
			check(t, err)
			defer lock.Close()
			if previous != nil {
				t.Error("a dead agent is a predecessor")
			}
		})
	}
}

func TestClaimGivesUpOnAnAgentThatTakesNoSuccessor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		lock, err := Lock(dir)
		check(t, err)
		defer lock.Close()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, _, err := Claim(ctx, dir); err == nil || !strings.Contains(err.Error(), "another agent holds "+dir) {
			t.Errorf("Claim: %v", err)
		}
	})
}

func TestClaimCanBeStoppedWhileTheOldAgentIsFrozen(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	dir := script(t, func(s *stage) {
		stop()
		s.freeze()
	})
	if _, _, err := Claim(ctx, dir); !errors.Is(err, context.Canceled) {
		t.Errorf("Claim: %v", err)
	}
}

func TestTakeCountsFailsIfThePredecessorDies(t *testing.T) {
	dir := script(t, func(s *stage) {
		s.offer(4, v1Offer)
		expect(t, s, v1Counts)
	})
	if err := startNewAgent(t, dir).takeCounts(t.Context()); !errors.Is(err, io.EOF) {
		t.Errorf("TakeCounts: %v", err)
	}
}

func TestTakeCountsCanBeStoppedWhileThePredecessorIsFrozen(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	dir := script(t, func(s *stage) {
		s.offer(4, v1Offer)
		expect(t, s, v1Counts)
		stop()
		s.freeze()
	})
	if err := startNewAgent(t, dir).takeCounts(ctx); err == nil {
		t.Error("TakeCounts succeeded")
	}
}

func TestASuccessorKeepsTheDirectoryIfItsPredecessorDiesLate(t *testing.T) {
	dir := script(t, func(s *stage) {
		s.offer(4, v1Offer)
		expect(t, s, v1Counts)
		io.WriteString(s, v1Traces)
		io.WriteString(s.counts, "counts")
	})
	next := startNewAgent(t, dir)
	check(t, next.takeCounts(t.Context()))
	next.Dismiss(t.Context(), Terms{TookMetrics: true})
	if !next.AwaitExit(t.Context()) || !locked(t, dir) {
		t.Error("the successor is not left alone with the lock")
	}
}

func TestAwaitExitCanBeStoppedWhileThePredecessorDrains(t *testing.T) {
	dir := script(t, func(s *stage) {
		s.offer(4, v1Offer)
		s.freeze()
	})
	if startNewAgent(t, dir).AwaitExit(cancelled()) {
		t.Error("AwaitExit reports an exit")
	}
}
