# The built-in tasks. Sources, splits and prompts are those of lm-evaluation-harness 0.4.13.
# Templates read the hub's columns, to which `rows.py` brings the publishers' files.
hellaswag:
  title: HellaSwag
  repo: Rowan/hellaswag
  official_rows: 10042
  prompt:
    doc_to_text: >-
      {{(activity_label ~ ': ' ~ ctx_a ~ ' ' ~ (ctx_b|default('')).capitalize())|without_tags}}
    doc_to_choice: "{{endings|map('without_tags')|list}}"
    doc_to_target: label
    doc_to_decontamination_query: "{{(ctx_a ~ ' ' ~ ctx_b|default(''))|without_tags}}"
piqa:
  title: PIQA
  repo: baber/piqa
  official_rows: 1838
  prompt:
    doc_to_text: "Question: {{goal}}\nAnswer:"
    doc_to_choice: ["{{sol1}}", "{{sol2}}"]
    doc_to_target: label
    doc_to_decontamination_query: goal
arc_easy:
  title: ARC-Easy
  repo: allenai/ai2_arc
  subset: ARC-Easy
  split: test
  official_rows: 2376
  prompt: &arc
    doc_to_text: "Question: {{question}}\nAnswer:"
    doc_to_choice: "{{choices.text}}"
    doc_to_target: "{{answerKey|trim|position_in(choices.label)}}"
    doc_to_decontamination_query: question
arc_challenge:
  title: ARC-Challenge
  repo: allenai/ai2_arc
  subset: ARC-Challenge
  split: test
  official_rows: 1172
  prompt: *arc
openbookqa:
  title: OpenBookQA
  repo: allenai/openbookqa
  subset: main
  split: test
  official_rows: 500
  prompt:
    doc_to_text: question_stem
    doc_to_choice: "{{choices.text}}"
    doc_to_target: "{{answerKey|trim|position_in(choices.label)}}"
sciq:
  title: SciQ
  repo: allenai/sciq
  split: test
  official_rows: 1000
  prompt:
    doc_to_text: "{{(support|default('')).lstrip()}}\nQuestion: {{question}}\nAnswer:"
    doc_to_choice: "{{[distractor1, distractor2, distractor3, correct_answer]}}"
    doc_to_target: 3
    doc_to_decontamination_query: question
winogrande:
  title: WinoGrande
  repo: allenai/winogrande
  subset: winogrande_xl
  official_rows: 1267
  metrics: [acc]
  prompt:
    choice_is_context: true
    doc_to_text: "{{(sentence|around_blank)[1].strip()}}"
    doc_to_choice:
      - "{{(sentence|around_blank)[0]}}{{option1}}"
      - "{{(sentence|around_blank)[0]}}{{option2}}"
    doc_to_target: "{{answer|position_in(['1', '2'])}}"
    doc_to_decontamination_query: sentence
boolq:
  title: BoolQ
  repo: aps/super_glue
  subset: boolq
  official_rows: 3270
  metrics: [acc]
  prompt:
    doc_to_text: "{{passage}}\nQuestion: {{question}}?\nAnswer:"
    doc_to_choice: ["no", "yes"]
    doc_to_target: label
    doc_to_decontamination_query: passage
copa:
  title: COPA
  repo: aps/super_glue
  subset: copa
  official_rows: 100
  metrics: [acc]
  prompt:
    doc_to_text: >-
      {{premise.strip()[:-1]}}
      {{['because', 'therefore'][question|position_in(['cause', 'effect'])]}}
    doc_to_choice:
      - " {{choice1[0].lower()}}{{choice1[1:]}}"
      - " {{choice2[0].lower()}}{{choice2[1:]}}"
    doc_to_target: label
    doc_to_decontamination_query: premise
lambada_openai:
  title: LAMBADA
  repo: EleutherAI/lambada_openai
  subset: default
  split: test
  shots_split: null
  official_rows: 5153
  metrics: [acc, perplexity]
  prompt:
    doc_to_text: "{{text.rpartition(' ')[0]}}"
    doc_to_target: " {{text.rpartition(' ')[2]}}"
    doc_to_decontamination_query: text
blimp:
  title: BLiMP
  repo: nyu-mll/blimp
  hub_split: train
  shots_split: null
  sampler: none
  official_rows: 67000
  metrics: [acc]
  prompt:
    doc_to_choice: ["{{sentence_good}}", "{{sentence_bad}}"]
    doc_to_target: 0
  members_count_alike: true
  members: [adjunct_island, anaphor_gender_agreement, anaphor_number_agreement,
    animate_subject_passive, animate_subject_trans, causative, complex_NP_island,
    coordinate_structure_constraint_complex_left_branch,
    coordinate_structure_constraint_object_extraction, determiner_noun_agreement_1,
    determiner_noun_agreement_2, determiner_noun_agreement_irregular_1,
    determiner_noun_agreement_irregular_2, determiner_noun_agreement_with_adj_2,
    determiner_noun_agreement_with_adj_irregular_1, determiner_noun_agreement_with_adj_irregular_2,
    determiner_noun_agreement_with_adjective_1, distractor_agreement_relational_noun,
    distractor_agreement_relative_clause, drop_argument, ellipsis_n_bar_1, ellipsis_n_bar_2,
    existential_there_object_raising, existential_there_quantifiers_1,
    existential_there_quantifiers_2, existential_there_subject_raising, expletive_it_object_raising,
    inchoative, intransitive, irregular_past_participle_adjectives, irregular_past_participle_verbs,
    irregular_plural_subject_verb_agreement_1, irregular_plural_subject_verb_agreement_2,
    left_branch_island_echo_question, left_branch_island_simple_question,
    matrix_question_npi_licensor_present, npi_present_1, npi_present_2, only_npi_licensor_present,
    only_npi_scope, passive_1, passive_2, principle_A_c_command, principle_A_case_1,
    principle_A_case_2, principle_A_domain_1, principle_A_domain_2, principle_A_domain_3,
    principle_A_reconstruction, regular_plural_subject_verb_agreement_1,
    regular_plural_subject_verb_agreement_2, sentential_negation_npi_licensor_present,
    sentential_negation_npi_scope, sentential_subject_island, superlative_quantifiers_1,
    superlative_quantifiers_2, tough_vs_raising_1, tough_vs_raising_2, transitive, wh_island,
    wh_questions_object_gap, wh_questions_subject_gap, wh_questions_subject_gap_long_distance,
    wh_vs_that_no_gap, wh_vs_that_no_gap_long_distance, wh_vs_that_with_gap,
    wh_vs_that_with_gap_long_distance]
mmlu:
  title: MMLU
  repo: cais/mmlu
  subset: all
  split: test
  shots_split: dev
  sampler: first_n
  official_rows: 14042
  metrics: [acc]
  prompt:
    description: "The following are multiple choice questions (with answers) about \
      {{subject.replace('_', ' ')}}.\n\n"
    doc_to_text: "{{question.strip()}}\n\
      A. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}\nD. {{choices[3]}}\nAnswer:"
    doc_to_choice: [A, B, C, D]
    doc_to_target: answer
    doc_to_decontamination_query: question
  members: [abstract_algebra, anatomy, astronomy, business_ethics, clinical_knowledge,
    college_biology, college_chemistry, college_computer_science, college_mathematics,
    college_medicine, college_physics, computer_security, conceptual_physics, econometrics,
    electrical_engineering, elementary_mathematics, formal_logic, global_facts, high_school_biology,
    high_school_chemistry, high_school_computer_science, high_school_european_history,
    high_school_geography, high_school_government_and_politics, high_school_macroeconomics,
    high_school_mathematics, high_school_microeconomics, high_school_physics,
    high_school_psychology, high_school_statistics, high_school_us_history,
    high_school_world_history, human_aging, human_sexuality, international_law, jurisprudence,
    logical_fallacies, machine_learning, management, marketing, medical_genetics, miscellaneous,
    moral_disputes, moral_scenarios, nutrition, philosophy, prehistory, professional_accounting,
    professional_law, professional_medicine, professional_psychology, public_relations,
    security_studies, sociology, us_foreign_policy, virology, world_religions]
