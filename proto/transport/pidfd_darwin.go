package transport

import "errors"

func getPeerPidfd(int) (int, error) { return 0, errors.ErrUnsupported }
