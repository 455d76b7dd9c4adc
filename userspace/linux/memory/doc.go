// Package memory keeps the agent within the memory that it has been given.
package memory
