package consensus

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	elections                           prometheus.Counter
	commitSeconds                       prometheus.Histogram
	writeSeconds                        prometheus.Histogram
	writeErrors                         prometheus.Counter
	snapshotSuccesses, snapshotFailures prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	buckets := prometheus.ExponentialBuckets(0.00025, 2, 15)
	// Both series start at 0, because a counter that first appears at 1 shows no increase to an alert.
	snapshots := factory.NewCounterVec(prometheus.CounterOpts{Name: "doyen_core_snapshots_total", Help: "Snapshots taken, by outcome."}, []string{"outcome"})
	return &metrics{
		elections:         factory.NewCounter(prometheus.CounterOpts{Name: "doyen_core_elections_total", Help: "Times that this core began to lead."}),
		commitSeconds:     factory.NewHistogram(prometheus.HistogramOpts{Name: "doyen_core_commit_seconds", Help: "Time from appending an entry to applying it, on the leader.", Buckets: buckets}),
		writeSeconds:      factory.NewHistogram(prometheus.HistogramOpts{Name: "doyen_core_disk_write_seconds", Help: "Time to write to the log and sync it.", Buckets: buckets}),
		writeErrors:       factory.NewCounter(prometheus.CounterOpts{Name: "doyen_core_disk_errors_total", Help: "Failed writes to the log."}),
		snapshotSuccesses: snapshots.WithLabelValues("ok"), snapshotFailures: snapshots.WithLabelValues("failed"),
	}
}

func (m *metrics) observeWrite(duration time.Duration, err error) {
	if err != nil {
		m.writeErrors.Inc()
		return
	}
	m.writeSeconds.Observe(duration.Seconds())
}
