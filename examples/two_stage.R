# A two-stage estimator with nlme and survival.
#
#     simstudy check examples/two_stage.R
#
# simstudy runs: Rscript two_stage.R VISITS PATIENTS OUT SEED

markers <- strsplit(Sys.getenv("SIMSTUDY_MARKER"), "\n")[[1]]
if (length(markers) > 1 || nzchar(Sys.getenv("SIMSTUDY_TIME_VARYING"))) {
  stop("unsupported model: it takes fev1 alone, and no time-varying covariate")
}

library(nlme)
library(survival)

arguments <- commandArgs(trailingOnly = TRUE)
visits <- read.csv(arguments[1], colClasses = c(id = "character"))
patients <- read.csv(arguments[2], colClasses = c(id = "character"))
set.seed(as.integer(arguments[4]))
if (!any(patients$event == 1)) stop("no events")

# Stage 1: a straight line for each patient.
visits <- merge(visits, patients[c("id", "age_c", "severe")], by = "id")
mixed <- lme(fev1 ~ time * severe + age_c, random = ~ time | id, data = visits)
beta <- fixef(mixed)
u <- as.matrix(ranef(mixed))[match(patients$id, rownames(ranef(mixed))), ]
u[is.na(u)] <- 0  # a patient with no visits follows the mean
level <- with(patients, beta["(Intercept)"] + beta["age_c"] * age_c + beta["severe"] * severe)
level <- level + u[, 1]
slope <- beta["time"] + beta["time:severe"] * patients$severe + u[, 2]

# Stage 2: Cox regression on each line's value at every event time.
patients$row <- seq_len(nrow(patients))
cox <- coxph(
  Surv(time, event) ~ age_c + severe + tt(row),
  data = patients,
  tt = function(row, t, ...) level[row] + slope[row] * t
)

estimates <- data.frame(
  parameter = c(
    paste0("marker.", sub("(Intercept)", "intercept", names(beta), fixed = TRUE)),
    "hazard.age_c", "hazard.severe", "assoc.value"
  ),
  estimate = c(beta, coef(cox)),
  se = sqrt(c(diag(vcov(mixed)), diag(vcov(cox))))
)
write.csv(estimates, arguments[3], row.names = FALSE)
