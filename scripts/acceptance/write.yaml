# The same model-written questions, answered in the model's own words after two examples.
task: podserve_write
dataset_path: json
dataset_kwargs: {data_files: {test: scripts/acceptance/questions.jsonl}}
test_split: test
output_type: generate_until
description: "Question: What is the capital of Italy?\nAnswer: Rome\n\nQuestion: What do cows drink?\nAnswer: water\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: ["\n", "."], do_sample: false, temperature: 0, max_gen_toks: 16}
metric_list: [{metric: exact_match, ignore_case: true, regexes_to_ignore: ["^ "]}]
metadata: {version: 1}
