package loadtracker

import "math"

// These lengths are in periods.
const (
	meanWindow  = 24 // two minutes
	noiseWindow = 60
	// shiftLength is how many consecutive outliers on one side replace the mean. A shorter spike is averaged in.
	shiftLength = 3
	// seedWindow is the weight of a committed cost in the mean of a new leader.
	seedWindow = 6
)

const (
	initialNoise = 0.08
	// A value is an outlier if its relative deviation exceeds both minOutlierDeviation and outlierFactor times the
	// usual one.
	minOutlierDeviation = 0.1
	outlierFactor       = 3
	// standardDeviationRatio converts a mean absolute deviation, for normally distributed noise.
	standardDeviationRatio = 1.25
)

// filter smooths one partition's load, given one value for each period. One moving average cannot both ignore noise
// and follow a shift within a minute, so filter keeps a long one and restarts it when it detects a shift.
// The zero value has no estimate.
type filter struct {
	mean float64
	// runSum and runLength describe the latest consecutive outliers on one side of mean, which excludes them.
	runSum float64
	// noise is the mean relative deviation of the values that were not part of a shift.
	noise float32
	// shiftNoise is the contribution of shifts. It raises the outlier threshold, so that a load that
	// oscillates is averaged instead of followed.
	shiftNoise            float32
	runLength             uint8
	meanCount, noiseCount uint8 // the periods in mean and in noise, up to their windows
}

func newSeededFilter(load float64) filter {
	return filter{mean: load, meanCount: seedWindow, noise: initialNoise, noiseCount: 1}
}

func (f *filter) hasEstimate() bool { return f.meanCount > 0 }

// getDeviation returns the relative difference between value and the mean, from 0 to 1.
func (f *filter) getDeviation(value float64) float32 {
	if value == f.mean {
		return 0
	}
	return float32(math.Abs(value-f.mean) / max(value, f.mean))
}

func (f *filter) addValue(value float64) {
	if !f.hasEstimate() {
		*f = filter{mean: value, meanCount: 1, noise: initialNoise, noiseCount: 1}
		return
	}
	f.shiftNoise -= f.shiftNoise / noiseWindow
	isOutlier := f.getDeviation(value) > max(minOutlierDeviation, outlierFactor*(f.noise+f.shiftNoise))
	if f.runLength > 0 {
		if runMean := f.runSum / float64(f.runLength); !isOutlier || (runMean > f.mean) != (value > f.mean) {
			for range f.runLength {
				f.averageValue(runMean)
			}
			f.runSum, f.runLength = 0, 0
		}
	}
	if !isOutlier {
		f.averageValue(value)
		return
	}
	f.runSum, f.runLength = f.runSum+value, f.runLength+1
	if f.runLength == shiftLength {
		runMean := f.runSum / shiftLength
		f.shiftNoise += f.getDeviation(runMean) * shiftLength / noiseWindow
		f.mean, f.meanCount, f.runSum, f.runLength = runMean, shiftLength, 0, 0
	}
}

func (f *filter) averageValue(value float64) {
	f.meanCount, f.noiseCount = min(f.meanCount+1, meanWindow), min(f.noiseCount+1, noiseWindow)
	f.noise += (f.getDeviation(value) - f.noise) / float32(f.noiseCount)
	f.mean += (value - f.mean) / float64(f.meanCount)
}

// getStandardError estimates the standard error of the mean.
func (f *filter) getStandardError() float64 {
	if !f.hasEstimate() {
		return 0
	}
	return standardDeviationRatio * float64(f.noise) * f.mean / math.Sqrt(float64(f.meanCount))
}
