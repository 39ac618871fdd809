package placement

// assignRoundRobin assigns the unassigned partitions to the remaining vacancies, round-robin across zones and
// across the workers of each zone.
func (pl *planner) assignRoundRobin() {
	zoneVacancies := make([]int, len(pl.zones))
	workerOrder := make([][]int32, len(pl.zones))
	for z, workers := range pl.zones {
		vacancies := make([]int, len(workers))
		for i, w := range workers {
			vacancies[i] = pl.vacancies[w]
		}
		workerOrder[z] = interleaveIndexes(vacancies)
		zoneVacancies[z] = len(workerOrder[z])
	}
	unassigned := pl.listUnassigned()
	for i, z := range interleaveIndexes(zoneVacancies) {
		pl.assignPartition(unassigned[i], pl.zones[z][workerOrder[z][0]])
		workerOrder[z] = workerOrder[z][1:]
	}
}

// interleaveIndexes returns a sequence in which each index i appears counts[i] times,
// at even intervals. Equal counts give a plain round robin.
func interleaveIndexes(counts []int) []int32 {
	total, n := 0, int64(len(counts))
	for _, count := range counts {
		total += count
	}
	// Occurrence j of index i is at the fraction (j + i/n) / counts[i] of the sequence.
	visitOccurrences := func(visit func(i int32, position int64)) {
		for i, count := range counts {
			for j := range int64(count) {
				visit(int32(i), (j*n+int64(i))*int64(total)/(int64(count)*n))
			}
		}
	}
	// Counting sort by position.
	next := make([]int32, total+1)
	visitOccurrences(func(_ int32, position int64) { next[position+1]++ })
	for position := range total {
		next[position+1] += next[position]
	}
	sequence := make([]int32, total)
	visitOccurrences(func(i int32, position int64) {
		sequence[next[position]] = i
		next[position]++
	})
	return sequence
}
