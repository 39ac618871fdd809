package clusterid

// WatchTerms reports whether several terms may be running or have leases. Until then only reports of
// the one such term can restrict it, so a caller need not poll. The channel closes when a term is added,
// an expired term is reported again, or a divergence is recorded.
func (r *Registry) WatchTerms() (hasSeveralTerms bool, changed <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	relevantCount, now := 0, r.now()
	for _, t := range r.terms {
		if t.isRelevant(now) {
			relevantCount++
		}
	}
	if r.termsChanged == nil {
		r.termsChanged = make(chan struct{})
	}
	return relevantCount > 1, r.termsChanged
}

// notifyWatchers requires r.mu.
func (r *Registry) notifyWatchers() {
	if r.termsChanged != nil {
		close(r.termsChanged)
		r.termsChanged = nil
	}
}
