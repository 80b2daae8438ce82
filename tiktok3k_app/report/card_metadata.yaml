{# The front matter that both dataset cards share. Without declared features, `datasets` would infer a fixed
   struct for `json` from five samples, and would need torchcodec, which converts the maps' values to RGB. #}
license: other
task_categories: [image-to-video, keypoint-detection]
tags: [dance, human-animation, webdataset]
{% if shard_patterns %}
configs:
- config_name: default
  data_files:
{% for split, pattern in shard_patterns.items() %}
  - {split: {{ "validation" if split == "val" else split }}, path: {{ pattern | tojson }}}
{% endfor %}
dataset_info:
  features:
  - {name: __key__, dtype: string}
  - {name: __url__, dtype: string}
  - {name: json, dtype: json}
{% for name in ("rgb", "seg", "depth", "normal") %}
  - {name: {{ name }}.mp4, dtype: binary}
{% endfor %}
{% for name in ("skeleton", "skeleton_raw") %}
  - {name: {{ name }}.npy, dtype: {array3_d: {shape: [null, 308, 3], dtype: float32}}}
{% endfor %}
  - {name: depth_range.npy, dtype: {array2_d: {shape: [null, 2], dtype: float32}}}
{% endif %}
