// Package readme runs the README's commands in order, and checks every link in the Markdown
// files. It builds into bin, uses only loopback, and exports nothing.
package readme
