"""The embedded model: a GGUF file run by llama.cpp, with no key and no server to set up."""
