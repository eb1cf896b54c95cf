"""Features that attach to the loop, each as an `Extension` or a tool."""
