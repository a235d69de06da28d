# Writes the model matrices that tests/formula/test_model_matrix.py compares with.
# Run from the repository's root: Rscript scripts/write_model_matrices.R
library(splines)
icuSetCollate(locale = "en_US")

set.seed(1)
row_count <- 24
draw <- function(levels) sample(rep_len(levels, row_count))
data <- data.frame(
  time = round(runif(row_count, 0, 5), 2),
  age = round(runif(row_count, 6, 40), 1),
  dose = draw(c(2, 10, 1)),
  g = draw(c(TRUE, FALSE)),
  h = draw(c(TRUE, FALSE, FALSE)),
  sex = draw(c("f", "m")),
  site = draw(c("a", "b", "c")),
  genotype = draw(c("homozygous", "Other", "none")),
  label = draw(c("b", "A", "a", "\u00c9b", "ec", "_z", "10", "9", "a b", "a-b", "ab", "Z")),
  stage = factor(draw(c("mild", "severe", "absent")), c("unused", "severe", "absent", "mild"))
)

formulas <- c(
  "1", "time*sex + age", "time + time:site", "0 + site", "site - 1 + sex", "time:site", "sex*site",
  "site*genotype", "genotype + site:genotype", "site:genotype", "0 + site:sex", "0 + time*site",
  "0 + time + time:site", "0 + time:site + time:sex", "time:site + time:sex", "time:age + time:site",
  "time:site + age", "time*sex*site", "time*sex*site - time:sex:site", "sex*site - sex",
  "(time + age + site)^2", "(time + age + sex + g)^3", "(time + age):(sex + g)",
  "(time + age)*(sex + g)", "(1 + time)*sex", "-1 + time", "time - 0", "0 + time + 1",
  "time %in% site", "site + time %in% site", "(time + age) %in% (site + sex)",
  "age*time %in% site", "site/time", "site/sex/time", "(site + sex)/time", "site/(time + age)",
  "g", "0 + g", "time:g", "time*g", "g:h", "g*h", "time:g + time:h", "time:I(g)", "time:I(!g)",
  "time:as.numeric(g)", "I(g + h)", "I(-g)", "time:I(age > 18)", "0 + I(time > 2)",
  "time:I(age > 18 & sex == 'f')", "I(age > 30 | !g & h)", "I(!age > 18)", "I(g == TRUE)",
  "I(site %in% c('a', 'c'))", "I(dose %in% 1:2)", "I(site != 'b')", "I(dose == '2')",
  "genotype", "label", "stage", "time*stage", "factor(dose)", "as.factor(dose)", "factor(g)",
  "factor(stage)", "factor(site, levels = c('c', 'a', 'b'))", "relevel(stage, 'mild')",
  "relevel(factor(dose), ref = '10')", "I(time^2 + 1)", "I(-time^2)", "I(2^-time)",
  "I(2^time^0.5)", "I(age - time - 1)", "I(age / 2 / dose)", "log(age, 2) + log(age, base = 10)",
  "log1p(time) + sqrt(age) + exp(-time) + abs(time - 2)", "pmax(2*time - 3, 0) + pmin(time, dose, 3)",
  "time:ifelse(age > 18, 1, 0)", "time:ifelse(age > 18, TRUE, FALSE)", "ifelse(g, time, age)",
  "ifelse(age > 18, 'adult', 'Child')", "cut(age, c(0, 12, 18, Inf))", "cut(dose, c(0, 2, 10))",
  "cut(dose, c(1, 2, 10), right = FALSE, include.lowest = TRUE)",
  "cut(dose, c(1, 2, 10), include.lowest = T)",
  "cut(age, breaks = c(-Inf, 18, Inf), labels = c('young', 'old'))", "poly(time, 3)",
  "poly(time, 2)*site", "poly(age, degree = 2, raw = TRUE)", "scale(age)", "time*scale(log(age))",
  "scale(age, scale = FALSE)", "scale(age, center = FALSE)", "scale(age, 18, 10)",
  "ns(time, 3)", "splines::ns(time, df = 2):sex", "site*ns(time, 2)", "bs(time, 5)",
  "ns(time, knots = c(1, 3), Boundary.knots = c(0.5, 4))",
  "bs(time, knots = 2, Boundary.knots = c(0, 5))"
)

format_entry <- function(formula) {
  frame <- model.frame(as.formula(paste("~", formula)), data, drop.unused.levels = TRUE)
  matrix <- model.matrix(attr(frame, "terms"), frame)
  columns <- jsonlite::toJSON(as.list(as.data.frame(matrix)), digits = 11)
  paste0(jsonlite::toJSON(formula, auto_unbox = TRUE), ": ", columns)
}
writeLines(
  c(
    paste0('{"data": ', jsonlite::toJSON(as.list(data)), ","),
    paste0('"stage_levels": ', jsonlite::toJSON(levels(data$stage)), ","),
    paste0('"matrices": {\n', paste(sapply(formulas, format_entry), collapse = ",\n"), "\n}}")
  ),
  "tests/data/formulas/model-matrices.json"
)
