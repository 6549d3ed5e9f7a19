"""Mistral computes what Llama does, as long as the context stays inside its sliding window."""

from dataclasses import replace

from asyncrl.models.families import llama

FAMILY = replace(llama.FAMILY, name="mistral")
