package routing

import "net/http"

// Middleware passes a request to next only if this worker holds the partition of its key. It answers
// 421 Misdirected Request otherwise, without reading the body, and 400 to a request with no key.
func (r *Receiver[State]) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		key, err := decodeKey(request.Header.Values(keyField))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		ctx, finish := r.admitRequest(request.Context(), key)
		if finish == nil {
			w.Header().Set(refusalField, request.Header.Get(callField))
			http.Error(w, errRefused.Error(), http.StatusMisdirectedRequest)
			return
		}
		defer finish()
		request = request.WithContext(ctx)
		request.Header = request.Header.Clone()
		request.Header.Del(callField)
		next.ServeHTTP(w, request)
	})
}
