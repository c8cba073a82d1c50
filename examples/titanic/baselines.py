"""Scores the output of `hvdtrain predict`, and scikit-learn's models on the same split."""

import sys

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

if __name__ == "__main__":
    predictions = pd.read_csv(sys.argv[1])
    passengers = pd.read_csv(predictions["file"][0], na_values="?")
    valid, train = passengers.loc[predictions["sample"]], passengers.drop(index=predictions["sample"])
    chances = {"hvdtrain": predictions["1"]}
    for model in (LogisticRegression(), HistGradientBoostingClassifier(random_state=0)):
        columns = make_column_transformer(
            (
                make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
                ["age", "sibsp", "parch", "fare"],
            ),
            (OneHotEncoder(handle_unknown="ignore"), ["pclass", "sex", "embarked"]),
        )
        pipeline = make_pipeline(columns, model).fit(train, train["survived"])
        chances[type(model).__name__] = pipeline.predict_proba(valid)[:, 1]
    for name, chance in chances.items():
        accuracy, area = (
            accuracy_score(valid["survived"], chance > 0.5),
            roc_auc_score(valid["survived"], chance),
        )
        print(f"{name}: accuracy {accuracy:.3f}, AUC {area:.3f} on {len(valid)} passengers")
