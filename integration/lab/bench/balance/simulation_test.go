package main

import "testing"

func TestTenantsWorkloadMeetsTargets(t *testing.T) {
	w := listTuningWorkloads()[2]
	if misses := compareBalancers(w, options{Seeds: 2, FirstSeed: 1000}); len(misses) > 0 {
		t.Error(misses)
	}
}

func TestBaselineMovesPartitionWithHighestBenefit(t *testing.T) {
	b := newBaseline(2, []int32{0, 0, 0, 1})
	b.runSecond([]float64{1, 4, 7, 2})
	if expected := [...]int32{0, 1, 0, 1}; [4]int32(b.listHolders()) != expected {
		t.Errorf("the holders are %v, expected %v", b.listHolders(), expected)
	}
}
