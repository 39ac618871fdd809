package limits

// Limits that a gateway checks before it decodes a request, because an empty message takes 2 or 3 bytes
// to send and over 100 to store.
const (
	MaxListLength    = MaxWorkers // elements in one list of a request
	MaxFrameCommands = 80_000     // above MessageBytes of the shortest valid commands
	MaxJSONValues    = 64 << 10   // in one body, at any depth
	MaxJSONDepth     = 8          // nested objects and arrays
)

// Estimates of the memory that decoding allocates, excluding the contents of strings.
const (
	DecodedMessageBytes = 128
	DecodedStringBytes  = 32 // for an element of a list
)
