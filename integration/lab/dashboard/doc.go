// Package dashboard tests the dashboard, `doyen ui` and the demo's fault injection in headless
// Chromium. Its tests require the system build tag, and it has no API.
package dashboard
