package view

import (
	"slices"

	"egress-guard/userspace/admin"
)

// WithValues returns the functions, and after them each listed value of "per" as a
// function named key/value. A function's own counts include those of its values.
func WithValues(functions []admin.Function) []admin.Function {
	all := slices.Clone(functions)
	for _, f := range functions {
		for _, v := range f.Stats.Values {
			all = append(all, admin.Function{
				Name: v.Function, Observe: f.Observe, Guarded: f.Guarded, Waiting: f.Waiting,
				Stats: admin.Stats{Function: v.Function, Allowed: v.Allowed, Refused: v.Refused, WouldRefuse: v.WouldRefuse, Budgets: v.Budgets},
			})
		}
	}
	return all
}
