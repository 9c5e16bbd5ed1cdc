from podserve.cluster import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    (result,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=8))
    print(result.outputs[0].text)
